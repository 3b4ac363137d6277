"""Joins the rows of concurrent requests into batches. No request waits for another to come."""

import asyncio
import collections
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pyarrow as pa

from tpuflow.serving.metrics import Metrics
from tpuflow.serving.version import Version


class _Job(NamedTuple):
    version: Version
    rows: pa.Table
    results: asyncio.Future[pa.Table]


class Batcher:
    """A batch is whatever has gathered while the one before it ran."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._queue = metrics, collections.deque[_Job]()
        self._device = ThreadPoolExecutor(1, "device")
        self._running: asyncio.Task[None] | None = None

    async def results(self, version: Version, rows: pa.Table) -> pa.Table:
        """A large request queues again after each batch, so that small ones get their turn."""
        answers, size = [], version.batch_rows
        for start in range(0, len(rows), size):
            results = asyncio.get_running_loop().create_future()
            self._queue.append(_Job(version, rows[start : start + size], results))
            if not self._running or self._running.done():
                self._running = asyncio.create_task(self._drain())
            answers.append(await results)
        return pa.concat_tables(answers)

    async def _drain(self) -> None:
        while self._queue:
            jobs = [self._queue.popleft()]
            version, count = jobs[0].version, len(jobs[0].rows)
            while self._queue and version.shares_batches and self._queue[0].version is version:
                if (count := count + len(self._queue[0].rows)) > version.batch_rows:
                    break
                jobs.append(self._queue.popleft())
            await self._run(jobs)

    async def _run(self, jobs: list[_Job]) -> None:
        rows, loop = pa.concat_tables(job.rows for job in jobs), asyncio.get_running_loop()
        try:
            results = await loop.run_in_executor(self._device, jobs[0].version.answer, rows)
        except Exception as error:
            if len(jobs) > 1:  # only the request that caused it is to fail
                for job in jobs:
                    await self._run([job])
            elif not jobs[0].results.done():
                jobs[0].results.set_exception(error)
            return
        self._metrics.batch_rows.observe(len(rows))
        for job in jobs:
            own, results = results[: len(job.rows)], results[len(job.rows) :]
            if not job.results.done():  # else its request was cancelled
                job.results.set_result(own)

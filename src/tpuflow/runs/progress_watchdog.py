"""The first worker's sign of progress. A dead or stuck host stops it at the next collective.

The launcher judges it, and not the workers, because a frozen process can do nothing about itself.
"""

import contextlib
import faulthandler
import sys
import time

from tpuflow.core import progress
from tpuflow.core.manifests import Manifest
from tpuflow.core.periodic import Periodic
from tpuflow.runs.job import PROGRESS_FILE, Job


class ProgressRecord(Manifest):
    FORMAT = "pulse"

    time: float
    mark: float  # changes with progress
    doing: str
    is_child: bool


def _limit(job: Job) -> float:
    return job.run.settings.launch.stall_minutes * 60


def _interval(job: Job) -> float:
    return min(30, _limit(job) / 10)


def start(job: Job, is_leader: bool, is_child: bool) -> None:
    shown = 0.0

    def beat() -> None:
        nonlocal shown
        mark, doing = progress.latest()
        if mark != shown and time.monotonic() - mark > 0.8 * _limit(job):
            shown = mark
            faulthandler.dump_traceback(sys.stderr)  # so that the log says where it stands
        if is_leader:
            record = ProgressRecord(time=time.time(), mark=mark, doing=doing, is_child=is_child)
            record.write(job.uri(PROGRESS_FILE))

    progress.emit("progress", "starting")
    with contextlib.suppress(OSError):  # the next one may get through
        beat()
    Periodic(_interval(job), beat)


def child_is_alive(job: Job) -> bool:
    """Whether a job on a platform is at this work, though its launcher may be gone."""
    record = ProgressRecord.find(job.uri(PROGRESS_FILE))
    return bool(record and record.is_child and time.time() - record.time < 3 * _interval(job))


class Watchdog:
    def __init__(self, job: Job, join_seconds: float) -> None:
        self._job, self._join_seconds = job, join_seconds
        self._record: ProgressRecord | None = None
        self._moved = self._looked = time.monotonic()

    def finding(self) -> str:
        """Say why the attempt must end, if it must."""
        now, limit = time.monotonic(), _limit(self._job)
        if now - self._looked < _interval(self._job):
            return ""
        if now - self._looked > max(limit, 60):  # nobody was looking, as when a laptop sleeps
            self._moved = now
        self._looked = now
        try:
            record = ProgressRecord.find(self._job.uri(PROGRESS_FILE))
        except OSError:  # which hides the workers' progress too
            self._moved = now
            return ""
        if record and (not self._record or record.mark != self._record.mark):
            self._record, self._moved = record, now
        if now - self._moved <= limit + (0 if self._record else self._join_seconds):
            return ""
        last = f"after {self._record.doing!r}" if self._record else "since they started"
        return (
            f"A host is dead or stuck: the workers got no further for {limit / 60:g} minutes "
            f"{last}. If that work takes so long, raise launch.stall_minutes."
        )

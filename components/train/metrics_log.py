"""A run's `metrics.jsonl`. Storage cannot append, so the file is written whole, now and then."""

import json
import time
from collections.abc import Mapping
from typing import Any

from tpuflow.components.handoffs import Run
from tpuflow.core import storage

FLUSH_SECONDS = 30
_FILE = "metrics.jsonl"


def read_metrics(run: Run) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in storage.read(run.uri(_FILE)).splitlines()]
    except FileNotFoundError:
        return []


class MetricsLog:
    def __init__(self, run: Run, resumed_from: int, writes: bool) -> None:
        """Forget the steps after `resumed_from`, which will be done again."""
        kept = [line for line in read_metrics(run) if line["step"] <= resumed_from]
        self._uri, self._writes = run.uri(_FILE), writes
        self._lines = [json.dumps(line) + "\n" for line in kept]
        self._last_step, self._last_time = resumed_from, time.monotonic()
        self._flushed = self._last_time
        self._batch_size = run.settings.train.batch_size

    def add(self, step: int, readings: Mapping[str, float]) -> None:
        now = time.monotonic()
        seconds = (now - self._last_time) / (step - self._last_step)
        speed = {"throughput": self._batch_size / seconds, "step_seconds": seconds}
        self._lines.append(json.dumps({"step": step, **readings, **speed}) + "\n")
        self._last_step, self._last_time = step, now
        if now - self._flushed >= FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._flushed = time.monotonic()
        if self._writes:
            storage.write(self._uri, "".join(self._lines).encode())

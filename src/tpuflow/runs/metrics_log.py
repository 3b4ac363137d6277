"""A run's `metrics.jsonl`. Storage cannot append, so the file is written whole, now and then."""

import contextlib
import json
import time
from collections.abc import Mapping
from typing import Any

from tpuflow.core import storage
from tpuflow.runs.artifacts import Run
from tpuflow.runs.tensorboard import Events

FLUSH_SECONDS = 30
FLUSH_SHARE = 0.005  # of the time so far, so that a long run writes a long file less often
METRICS_FILE, VALIDATION_FILE = "metrics.jsonl", "validation.jsonl"
_ALWAYS = {"step", "loss", "throughput"}


def read_metrics(run: Run) -> list[dict[str, Any]]:
    return _lines(run.uri(METRICS_FILE), _ALWAYS)


def read_validation(run: Run) -> list[dict[str, Any]]:
    return _lines(run.uri(VALIDATION_FILE), {"step"})


def log_validation(run: Run, step: int, metrics: Mapping[str, float]) -> None:
    """It replaces those of this step and of later ones, which an attempt that was lost has left."""
    lines = [line for line in read_validation(run) if line["step"] < step]
    lines += [{"step": step, **metrics}] if metrics else []
    storage.write(run.uri(VALIDATION_FILE), "".join(json.dumps(it) + "\n" for it in lines).encode())


def _lines(uri: str, needed: set[str]) -> list[dict[str, Any]]:
    try:
        content = storage.read(uri)
    except FileNotFoundError:
        return []
    lines = []
    for text in content.splitlines():
        with contextlib.suppress(ValueError):  # a spoilt line must not keep the run from going on
            lines.append(json.loads(text))
    return [line for line in lines if isinstance(line, dict) and line.keys() >= needed]


class MetricsLog:
    def __init__(self, run: Run, resumed_from: int, writes: bool) -> None:
        """Forget the steps after `resumed_from`, which will be done again."""
        self._run = run
        self.earlier = read_metrics(run) if writes else []
        self._uri, self._events = (
            run.uri(METRICS_FILE),
            Events(run, resumed_from) if writes else None,
        )
        kept = (line for line in self.earlier if line["step"] <= resumed_from)
        self._lines = [json.dumps(line) + "\n" for line in kept]
        self._began = self._flushed = time.monotonic()

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        if not self._events:
            return
        self._lines.append(json.dumps({"step": step, **figures}) + "\n")
        self._events.add(step, figures)
        now = time.monotonic()
        if now - self._flushed >= max(FLUSH_SECONDS, FLUSH_SHARE * (now - self._began)):
            with contextlib.suppress(OSError):  # the next one holds these lines too
                self.flush()

    def add_validation(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._events and metrics:
            log_validation(self._run, step, metrics)
            self._events.add(step, {f"validation/{name}": value for name, value in metrics.items()})
            self._events.flush(".validation")

    def flush(self) -> None:
        self._flushed = time.monotonic()
        if self._events:
            storage.write(self._uri, "".join(self._lines).encode())
            self._events.flush()

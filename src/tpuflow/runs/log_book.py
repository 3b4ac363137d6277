"""Stores what a local run prints, for `tpuflow runs logs`."""

import collections
import contextlib
import time
from typing import Any

from tpuflow.core import storage
from tpuflow.core.manifests import Manifest
from tpuflow.core.periodic import Periodic
from tpuflow.runs import reuse
from tpuflow.runs.artifacts import Run

FLUSH_SECONDS, PROGRESS_SECONDS = 10, 10
FIRST_LINES, LAST_LINES = 1000, 9000


class Attempt(Manifest):
    FORMAT = "attempt"

    started: float
    seen: float  # when its runner last showed that it lives, or 0 once that has ended

    @property
    def is_going(self) -> bool:
        return time.time() - self.seen < 3 * FLUSH_SECONDS


class LogBook:
    """It writes nothing until it is given the `run`, so that a refused one leaves no trace."""

    def __init__(self) -> None:
        self.run: Run | None = None
        self.step = "resolve"
        self._first, self._last = list[str](), collections.deque[str](maxlen=LAST_LINES)
        self._started, self._noted, self._is_stored = time.time(), time.time(), False
        self._flushing = Periodic(FLUSH_SECONDS, lambda: self._flush(time.time()))

    def open(self, run: Run) -> None:
        self.run = run
        self._flush(time.time())

    def add(self, event: dict[str, Any]) -> None:
        if event["kind"] == "progress" and time.time() - self._noted < PROGRESS_SECONDS:
            return
        self.step = event["text"] if event["kind"] == "step" else self.step
        self._noted, self._is_stored = time.time(), False
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        lines = self._first if len(self._first) < FIRST_LINES else self._last
        lines.append(f"{stamp} {'  ' * (event['kind'] != 'step')}{event['text']}\n")

    def close(self) -> None:
        self._flushing.__exit__()
        with contextlib.suppress(OSError):
            self._flush(0)

    def _flush(self, seen: float) -> None:
        if not (run := self.run):
            return
        if not self._is_stored:
            self._is_stored, gap = True, ["...\n"] * (len(self._last) == LAST_LINES)
            text = "".join([*self._first, *gap, *self._last.copy()])
            storage.write(run.uri("logs", f"{run.execution}.txt"), text.encode(errors="replace"))
        Attempt(started=self._started, seen=seen).write(run.uri("logs", f"{run.execution}.json"))


def attempt_of(run: Run) -> Attempt | None:
    return reuse.find(Attempt, run.uri("logs", f"{run.execution}.json"))


def log_of(run: Run) -> str:
    """Of every time that it was started on a machine of one's own, in order."""
    names = (name for name in storage.children(run.uri("logs")) if name.endswith(".txt"))
    return "".join(sorted(storage.read(run.uri("logs", name)).decode() for name in names))

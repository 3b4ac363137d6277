"""What steps and workers tell the user: log lines in a pod, events for the local runner."""

import json
import os
import sys
import time
from typing import Any

EVENTS_VARIABLE = "TPUFLOW_EVENTS"
_muted = False


def mute() -> None:
    """Silence this process, because another host says the same."""
    global _muted
    _muted = True


def emit(kind: str, text: str, **fields: Any) -> None:
    if _muted:
        return
    if path := os.environ.get(EVENTS_VARIABLE):
        with open(path, "ab", buffering=0) as events:  # one write, so lines never interleave
            events.write(json.dumps({"kind": kind, "text": text, **fields}).encode() + b"\n")
    else:
        print(text, file=sys.stderr, flush=True)


def note(text: str) -> None:
    emit("note", text)


class Progress:
    """Reports how far long work has come, at a rate that a reader can follow."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self._label, self._total, self._done = label, total, done
        self._interval = 0.25 if EVENTS_VARIABLE in os.environ else 10.0
        self._reported = time.monotonic()

    def advance(self, amount: int = 1, detail: str = "") -> None:
        self._done += amount
        if time.monotonic() - self._reported >= self._interval:
            self._reported = time.monotonic()
            text = f"{self._label} {self._done:,}/{self._total:,}  {detail}".strip()
            emit("progress", text, done=self._done, total=self._total)

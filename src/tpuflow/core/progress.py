"""What steps and workers tell the user: log lines in a pod, events for the local runner."""

import contextlib
import json
import os
import re
import sys
import time
from typing import Any

EVENTS_VARIABLE = "TPUFLOW_EVENTS"
_SPEAKER_VARIABLE = "TPUFLOW_SPEAKER"
STARTED = time.monotonic()  # about when this process did
_muted = False
_latest = (0.0, "")
_warnings: list[str] = []


def mute() -> None:
    """Silence this process, because another host says the same."""
    global _muted
    _muted = True


def speak_as(name: str) -> None:
    """Start each line of this process and of its workers so, where several run side by side."""
    os.environ[_SPEAKER_VARIABLE] = name


def latest() -> tuple[float, str]:
    """Return when this process last got on with its work, by `time.monotonic`, and with what."""
    return _latest


def mark(text: str) -> None:
    """Note that the work gets on, without saying so."""
    global _latest
    _latest = time.monotonic(), text


def emit(kind: str, text: str, **fields: Any) -> None:
    mark(text)
    if _muted:
        return
    if kind in ("note", "progress") and (speaker := os.environ.get(_SPEAKER_VARIABLE)):
        text = f"{speaker}: {text}"
    if path := os.environ.get(EVENTS_VARIABLE):
        # In one write, so that lines never interleave. On a full disk, the runner says why.
        with contextlib.suppress(OSError), open(path, "ab", buffering=0) as events:
            events.write(json.dumps({"kind": kind, "text": text, **fields}).encode() + b"\n")
    else:
        print(text, file=sys.stderr, flush=True)


def tell_runner(kind: str, **fields: Any) -> None:
    """Emit an event that has no place in a log."""
    if EVENTS_VARIABLE in os.environ:
        emit(kind, _latest[1], **fields)


def note(text: str) -> None:
    emit("note", text)


def warn(text: str) -> None:
    """Say it in the log, and keep it for the summary of the run or the command."""
    note(f"Warning: {text}")
    speaker = os.environ.get(_SPEAKER_VARIABLE)
    _warnings.append(f"{speaker}: {text}" if speaker else text)


def take_warnings() -> list[str]:
    taken, _warnings[:] = list(dict.fromkeys(_warnings)), []
    return taken


def printable(text: str) -> str:
    """File and class names may hold control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


class Progress:
    """Reports how far long work has come, at a rate that a reader can follow. 0 is no total."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self._label, self._total, self._done = label, total, done
        self._interval = 0.25 if EVENTS_VARIABLE in os.environ else 10.0
        self._reported = time.monotonic()

    def advance(self, amount: int = 1, detail: str = "") -> None:
        self._done += amount
        of = f"/{self._total:,}" if self._total else ""
        text = f"{self._label} {self._done:,}{of}  {detail}".strip()
        mark(text)
        if time.monotonic() - self._reported >= self._interval:
            self._reported = time.monotonic()
            emit("progress", text, done=self._done, total=self._total or None)

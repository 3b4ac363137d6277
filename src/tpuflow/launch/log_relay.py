"""Carries what workers print to the step's log, through storage, the same on every platform."""

import contextlib
import io
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TextIO

from tpuflow.core import progress, storage
from tpuflow.core.periodic import Periodic
from tpuflow.runs.job import Job

SEND_SECONDS = 10
PASS_SECONDS, LAST_PASS_SECONDS = 5, 120
AT_ONCE = 32
MAX_HELD_CHARACTERS = 200_000


class _Copying(io.TextIOWrapper):
    def __init__(self, stream: TextIO, sender: "Sender") -> None:
        super().__init__(stream.buffer, "utf-8", "backslashreplace", line_buffering=True)
        self._sender = sender

    def write(self, text: str) -> int:
        self._sender.hold(text)
        return super().write(text)


class Sender:
    def __init__(self, job: Job, host: str) -> None:
        self._job, self._host = job, host
        self._held, self._lock = "", threading.RLock()
        sys.stdout, sys.stderr = _Copying(sys.stdout, self), _Copying(sys.stderr, self)
        Periodic(SEND_SECONDS, self.send)

    def hold(self, text: str) -> None:
        with self._lock:
            self._held = (self._held + text)[-MAX_HELD_CHARACTERS:]

    def send(self) -> None:
        with self._lock:
            text, _, self._held = self._held.rpartition("\n")
        if text:
            with contextlib.suppress(OSError):  # the platform's own log has it too
                uri = self._job.uri("log", f"{time.time_ns()}-{self._host}")
                storage.write(uri, text.encode(errors="backslashreplace"))


def relay(job: Job, seconds: float = PASS_SECONDS) -> None:
    """Pass on the oldest lines. What is left after `seconds` waits, for the job needs renewing."""
    deadline, folder = time.monotonic() + seconds, job.uri("log")
    names = [name for name in storage.children(folder) if name[0].isdigit()]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        for start in range(0, len(names), AT_ONCE):
            uris = [storage.join(folder, name) for name in names[start : start + AT_ONCE]]
            for name, content in zip(names[start:], pool.map(storage.read, uris), strict=False):
                for line in content.decode().splitlines():
                    progress.note(f"[worker {name.partition('-')[2]}] {line}")
            job.remove(*(f"log/{name}" for name in names[start : start + AT_ONCE]))
            if time.monotonic() > deadline:
                return

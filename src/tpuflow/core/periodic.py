"""Repeats an action in the background, as leases, heartbeats and logs need."""

import contextlib
import threading
from collections.abc import Callable
from typing import Self


class Periodic:
    """Calls `action` every `seconds`: until its `with` block ends, or else for good."""

    def __init__(self, seconds: float, action: Callable[[], object]) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._repeat, args=(seconds, action), daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()  # so that no late write undoes what the caller does next

    def _repeat(self, seconds: float, action: Callable[[], object]) -> None:
        while not self._stopped.wait(seconds):
            with contextlib.suppress(OSError):  # the next one may get through
                action()

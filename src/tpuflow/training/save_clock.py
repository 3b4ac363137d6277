"""Says when `checkpoint.every_minutes` have passed, at the same step on every host."""

import time
from typing import Any

import jax

from tpuflow.engine import hosts


class SaveClock:
    """Agreeing stops the devices, so the hosts do it only halfway to each estimate of the end."""

    def __init__(self, minutes: float, step: int) -> None:
        self._seconds, self._first_step = minutes * 60, step
        self._began = self._saved = time.monotonic()
        self._next_look = step + 1

    def is_due(self, step: int, state: Any) -> bool:
        if jax.process_count() == 1:
            return time.monotonic() - self._saved >= self._seconds
        if step < self._next_look:
            return False
        jax.block_until_ready(state)
        now, done = time.monotonic(), step - self._first_step
        left, pace = self._saved + self._seconds - now, (now - self._began) / done
        wait = hosts.from_leader(0 if left <= 0 else min(done, 1 + int(left / pace / 2)))
        self._next_look = step + max(1, wait)
        return not wait

    def restart(self) -> None:
        self._saved = time.monotonic()

"""Lets hosts that work at their own pace finish together, through storage.

The watchdog follows the leader alone. So the leader, once done, counts the others' progress as its
own. A collective could not tell a slow host from a stuck one, and has a time limit besides.
"""

import contextlib
import time
from collections.abc import Iterator

import jax

from tpuflow.core import progress
from tpuflow.core.manifests import Manifest
from tpuflow.core.periodic import Periodic
from tpuflow.engine import hosts
from tpuflow.runs.artifacts import Run

MAX_SECONDS = 30  # between two records, and between two looks


class Pace(Manifest):
    FORMAT = "pace"

    round: int
    mark: float  # changes with progress
    is_done: bool


@contextlib.contextmanager
def at_own_pace(run: Run) -> Iterator[None]:
    """Every host must enter it."""
    if jax.process_count() == 1:
        yield
        return
    number = hosts.from_leader(time.time_ns() % 2**31)  # which tells older records from these
    longest = min(MAX_SECONDS, 6 * run.settings.launch.stall_minutes)

    def tell(is_done: bool = False) -> None:
        pace = Pace(round=number, mark=progress.latest()[0], is_done=is_done)
        pace.write(run.uri("paces", str(jax.process_index())))

    with Periodic(longest, tell):
        yield
    if not hosts.is_leader():
        tell(is_done=True)
    awaited = dict.fromkeys(range(1, jax.process_count()) if hosts.is_leader() else [0], 0.0)
    began = time.monotonic()
    while awaited:
        time.sleep(min(longest, 0.02 + (time.monotonic() - began) / 10))
        for host, mark in list(awaited.items()):
            if (pace := Pace.find(run.uri("paces", str(host)))) and pace.round == number:
                if pace.mark != mark or not hosts.is_leader():
                    progress.mark("waiting for the other hosts")
                awaited[host] = pace.mark
                if pace.is_done:
                    del awaited[host]
    tell(is_done=True)

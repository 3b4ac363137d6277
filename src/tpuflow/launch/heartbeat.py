"""The launcher's sign of life. Workers that miss it leave, so a cancelled run holds no chips.

A step that is cancelled in the Kubeflow UI is killed at once, and cannot remove its job.
"""

import contextlib
import threading
import time
from collections.abc import Callable

from tpuflow.core import storage
from tpuflow.core.periodic import Periodic
from tpuflow.runs.job import Job


def _limit(job: Job) -> float:
    return job.run.settings.launch.heartbeat_minutes * 60


def _interval(job: Job) -> float:
    return min(30, _limit(job) / 10)


def beating(job: Job) -> Periodic:
    def beat() -> None:
        storage.write(job.uri("heartbeat"), str(time.time()).encode())

    beat()
    return Periodic(_interval(job), beat)


def is_fresh(job: Job) -> bool:
    try:
        return time.time() - float(storage.read(job.uri("heartbeat"))) < _limit(job)
    except FileNotFoundError:
        return False


def is_beating(job: Job) -> bool:
    """Wait for another launcher's next beat, since that of one just cancelled is still fresh."""
    if not is_fresh(job):
        return False
    before = storage.read(job.uri("heartbeat"))
    time.sleep(2 * _interval(job))
    return storage.read(job.uri("heartbeat")) != before


def watch(job: Job, on_silence: Callable[[], None]) -> None:
    def listen() -> None:
        heard = time.monotonic()
        while time.monotonic() - heard < _limit(job):
            with contextlib.suppress(OSError):
                if not is_fresh(job):
                    break
                heard = time.monotonic()
            time.sleep(_interval(job))
        on_silence()

    threading.Thread(target=listen, daemon=True).start()

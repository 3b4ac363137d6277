"""Keeps two processes on one machine or shared folder from working on the same run."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from tpuflow.components.handoffs import Run
from tpuflow.core import storage
from tpuflow.core.errors import InputError


@contextlib.contextmanager
def hold_run_lock(run: Run) -> Iterator[None]:
    """The kernel frees the lock with its holder, so a killed run can be resumed at once."""
    if not storage.is_local(run.uri()):
        yield
        return
    os.makedirs(run.uri(), exist_ok=True)
    with open(run.uri(".lock"), "w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"The run {run.run_id} is still going elsewhere. Wait for it, or use a new run id."
            ) from None
        yield

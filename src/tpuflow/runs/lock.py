"""Keeps two live runs from writing to one run id."""

import contextlib
import fcntl
import itertools
import os
import secrets
import time
from collections.abc import Iterator

from tpuflow.core import progress, storage
from tpuflow.core.errors import InputError
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import Manifest
from tpuflow.core.periodic import Periodic
from tpuflow.runs.artifacts import Run

RENEW_SECONDS, LEASE_SECONDS = 5, 45


class Lease(Manifest):
    """Numbered, and made with create-if-absent. The highest number holds the run."""

    FORMAT = "lease"

    execution: str
    stamp: str  # new at each renewal, and empty once the run is let go
    time: float


class StillGoing(InputError):
    pass


def hold_run_lock(run: Run) -> contextlib.AbstractContextManager[None]:
    return _lock(run, run.uri())


@contextlib.contextmanager
def awaited_lock(run: Run, folder: str, doing: str) -> Iterator[None]:
    """Lock a folder that runs share, and wait for whichever has it."""
    with contextlib.ExitStack() as stack:
        for attempt in itertools.count():
            try:
                stack.enter_context(_lock(run, folder))
                break
            except StillGoing:
                if not attempt:
                    progress.note(f"Waiting for another run that {doing}")
                time.sleep(min(RENEW_SECONDS, 0.2 * attempt))
        yield


def _lock(run: Run, folder: str) -> contextlib.AbstractContextManager[None]:
    return _file_lock(run, folder) if storage.is_local(folder) else _leased(run, folder)


def is_held(layout: Layout, run_id: str) -> bool:
    if not storage.is_local(layout.root):
        last = _last_number(folder := layout.run(run_id))
        lease = Lease.read(_uri(folder, last)) if last else None
        return bool(lease and lease.stamp and time.time() - lease.time < 10 * LEASE_SECONDS)
    try:
        with open(layout.run(run_id, ".lock")) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False


def still_going(run: Run) -> StillGoing:
    return StillGoing(
        f"The run {run.run_id} is still going elsewhere. Wait for it, or use a new run id."
    )


@contextlib.contextmanager
def _file_lock(run: Run, folder: str) -> Iterator[None]:
    """The kernel frees the lock with its holder, so a killed run can be resumed at once."""
    os.makedirs(folder, exist_ok=True)
    with open(storage.join(folder, ".lock"), "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise still_going(run) from None
        yield


@contextlib.contextmanager
def _leased(run: Run, folder: str) -> Iterator[None]:
    number = _last_number(folder)
    if number:
        _outwait(run, _uri(folder, number))
    uri = _uri(folder, number + 1)
    if not storage.create(uri, _lease(run).to_bytes()):
        raise still_going(run)

    def renew() -> None:
        if storage.is_file(_uri(folder, number + 2)):
            # At once, and tidying nothing: the job and its files are the other's now.
            progress.emit("failure", str(still_going(run)), exit_status=2)
            os._exit(InputError.exit_status)
        _lease(run).write(uri)

    try:
        with Periodic(RENEW_SECONDS, renew):
            yield
    finally:
        with contextlib.suppress(OSError):  # it runs out by itself
            _lease(run).model_copy(update={"stamp": ""}).write(uri)


def _outwait(run: Run, uri: str) -> None:
    """A retried step takes over from itself. Another's lease must stand still until it runs out."""
    first = Lease.read(uri)
    left = min(LEASE_SECONDS, first.time + LEASE_SECONDS - time.time())
    if not first.stamp or first.execution == run.execution:
        return
    left = max(left, 2 * RENEW_SECONDS)  # whatever the other's clock says
    progress.note(f"Waiting up to {left:.0f} s, to see whether the run is going elsewhere")
    end = time.monotonic() + left
    while time.monotonic() < end and (stamp := Lease.read(uri).stamp):
        if stamp != first.stamp:
            raise still_going(run)
        time.sleep(RENEW_SECONDS / 5)


def _lease(run: Run) -> Lease:
    return Lease(execution=run.execution, stamp=secrets.token_hex(8), time=time.time())


def _uri(folder: str, number: int) -> str:
    return storage.join(folder, "leases", f"{number:08}")


def _last_number(folder: str) -> int:
    names = storage.children(storage.join(folder, "leases"))
    return max(map(int, filter(str.isdigit, names)), default=0)

"""How runs and `tpuflow clean` keep out of each other's way.

A run first says what it needs, and then waits for any cleaning to end. A cleaning first says that
it is going, and then looks at what runs need. So at least one of the two sees the other.
"""

import contextlib
import errno
import re
import time
from collections.abc import Iterator

from tpuflow.core import ownership, progress, storage
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import Manifest
from tpuflow.core.periodic import Periodic
from tpuflow.runs import reuse
from tpuflow.runs.artifacts import Run

ACTIVITY_FILE, CLAIMS_FOLDER = "activity.json", "datasets"
RENEW_SECONDS, STALE_SECONDS, LOOK_SECONDS = 10, 120, 1
_CLEANING = re.compile(r"[0-9a-f]{16}\.json")


class Activity(Manifest):
    FORMAT = "activity"

    time: float
    is_finished: bool = False


def begin(run: Run) -> None:
    Activity(time=time.time()).write(run.uri(ACTIVITY_FILE))
    outwait_cleaning(run.layout)


def finish(run: Run) -> None:
    run.folder.remove(f"snapshots/{run.execution}")  # or each night's would list all nights' files
    Activity(time=time.time(), is_finished=True).write(run.uri(ACTIVITY_FILE))


def claim(run: Run, dataset: str) -> None:
    """Call this before the dataset of this name is looked for."""
    if not run.run_id:  # as for `tpuflow plan`
        return
    if not storage.is_file(uri := run.uri(CLAIMS_FOLDER, dataset)):
        storage.write(uri, b"")
    outwait_cleaning(run.layout)


@contextlib.contextmanager
def cleaning(layout: Layout) -> Iterator[None]:
    with ownership.passing_file(layout.cleaning(), "{}.json") as uri, _announced(uri):
        yield


def _announced(uri: str) -> Periodic:
    def renew() -> None:
        Activity(time=time.time()).write(uri)

    try:
        renew()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # which keeps runs from starting too
            raise
    return Periodic(RENEW_SECONDS, renew)


def outwait_cleaning(layout: Layout) -> None:
    def is_going() -> bool:
        names = filter(_CLEANING.fullmatch, storage.children(layout.cleaning()))
        found = (reuse.find(Activity, layout.cleaning(name)) for name in names)
        return any(sign and time.time() - sign.time < STALE_SECONDS for sign in found)

    if is_going():
        progress.note("Waiting for `tpuflow clean` to end")
        while is_going():
            time.sleep(LOOK_SECONDS)

"""Removes what a survey has found, so that an interruption leaves nothing that seems whole."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tpuflow.core.progress import Progress
from tpuflow.runs.cleaning import Unused


def remove(unused: Sequence[Unused]) -> None:
    meter = Progress("removing", len(unused))
    with ThreadPoolExecutor(8) as pool:
        for kind in dict.fromkeys(found.kind for found in unused):
            for _ in pool.map(_remove, [found for found in unused if found.kind == kind]):
                meter.advance()


def _remove(unused: Unused) -> None:
    folder = unused.folder
    if unused.kind.endswith("run"):
        files = (file.path for file in folder.files("checkpoints"))
        folder.remove("trained.json", *(path for path in files if path.endswith("/manifest.json")))
    if unused.kind == "listings":  # whose folder stays, for a plan may be writing there
        for file in folder.files():
            folder.remove(file.path)
    else:
        folder.remove()

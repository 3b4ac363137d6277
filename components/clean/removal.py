"""Removes what a survey has found, so that an interruption leaves nothing that seems whole."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tpuflow.components.clean.claims import ACTIVITY_FILE
from tpuflow.components.clean.survey import Unused
from tpuflow.core import storage
from tpuflow.core.progress import Progress

_LAST = (ACTIVITY_FILE, "run.json")  # by which the next cleaning knows a half-removed run


def remove(unused: Sequence[Unused]) -> None:
    meter = Progress("removing", len(unused))
    with ThreadPoolExecutor(16) as pool:
        for kind in dict.fromkeys(found.kind for found in unused):
            each = _run if kind.endswith("run") else _manifest_first
            for _ in pool.map(each, [found.uri for found in unused if found.kind == kind]):
                meter.advance()


def _manifest_first(uri: str) -> None:
    if not storage.is_file(uri):
        storage.remove(storage.join(uri, "manifest.json"))
        storage.remove(uri)


def _run(uri: str) -> None:
    for step in storage.children(checkpoints := storage.join(uri, "checkpoints")):
        _manifest_first(storage.join(checkpoints, step))
    for name in set(storage.children(uri)) - set(_LAST):
        storage.remove(storage.join(uri, name))
    storage.remove(uri)

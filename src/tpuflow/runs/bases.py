"""The records of the frozen weights that LoRA's checkpoints share."""

from tpuflow.core import ownership
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import Manifest, Record
from tpuflow.core.ownership import Owned
from tpuflow.runs import reuse


class Base(Record):
    """What a checkpoint knows of its own."""

    name: str
    checksums: dict[str, int]


class StoredBase(Manifest):
    FORMAT = "base"

    folder: str  # Orbax's. Each writer has its own, and the first manifest wins
    checksums: dict[str, int]
    files: dict[str, str]


def manifest_uri(layout: Layout, name: str) -> str:
    return layout.bases(name, "manifest.json")


def find_base(layout: Layout, name: str) -> StoredBase | None:
    return reuse.find(StoredBase, manifest_uri(layout, name))


def arrays_uri(layout: Layout, name: str) -> str:
    stored = find_base(layout, name)
    return layout.bases(name, stored.folder if stored else "arrays")


def folder_of(layout: Layout, name: str) -> Owned:
    """`name` is one that a run has claimed."""
    return Owned(ownership.BASE, layout.bases(name), is_proven=True)


def discard(layout: Layout, name: str) -> None:
    """For one that is damaged. The next job that needs it stores it anew."""
    stored = find_base(layout, name)
    folder_of(layout, name).remove("manifest.json")
    if stored:
        folder_of(layout, name).remove(stored.folder)

"""WebDataset: a tar file in which neighbours with one name, up to the first dot, make a row."""

import io
import itertools
import json
import posixpath
import tarfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from tpuflow.data import images
from tpuflow.data.formats import unpacking
from tpuflow.data.formats.contract import (
    MAX_RECORD_BYTES,
    BadFile,
    BadRow,
    Batch,
    ByteRange,
    Opened,
    gathered,
)
from tpuflow.data.formats.json_rows import checked
from tpuflow.runs import listing

TEXT_COLUMNS = {"cls": "label", "cls2": "label", "txt": "text"}


def batches(opened: Opened) -> Iterator[Batch]:
    samples = itertools.groupby(_members(opened), lambda member: member[0])
    return gathered((_row(key, list(members)) for key, members in samples), 1)


def cuts(opened: Opened, size: int) -> Iterator[ByteRange]:
    return iter(())


def _members(opened: Opened) -> Iterator[tuple[str, str, bytes | None]]:
    """Yield each file's key, its suffixes and, unless it is too large, its content."""
    with tarfile.open(fileobj=unpacking.unpacked(opened.file), mode="r|") as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            path = listing.as_text(posixpath.normpath(member.name))
            if member.isfile() and not listing.is_hidden(path):
                folder, name = posixpath.split(path)
                key, _, suffix = name.partition(".")
                file = member.size <= MAX_RECORD_BYTES and archive.extractfile(member)
                yield posixpath.join(folder, key), suffix.lower(), file.read() if file else None
        # `tarfile` takes a damaged header, or none, for the end. That is two blocks of zeros.
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise BadFile("it is cut short or damaged")


def _row(key: str, members: list[tuple[str, str, bytes | None]]) -> tuple[Any, int]:
    row: dict[str, Any] = {"key": key}
    for _, suffix, content in members:
        if content is None:
            return BadRow(f"its .{suffix} is over {MAX_RECORD_BYTES >> 20} MB"), 0
        try:
            row = _fields(suffix, content) | row
        except (ValueError, RecursionError, MemoryError, EOFError, BadRow) as error:
            return BadRow(f"its .{suffix} cannot be read ({error!s:.80})"), 0
    return row, sum(len(content or b"") for *_, content in members)


def _fields(suffix: str, content: bytes) -> dict[str, Any]:
    """Pickles and other kinds are never opened."""
    name, _, kind = suffix.rpartition(".")
    if images.SUFFIXES.fullmatch(kind):
        return {name or "image": content}
    if kind in TEXT_COLUMNS:
        return {name or TEXT_COLUMNS[kind]: content.decode("utf-8-sig").strip()}
    if kind == "npy":
        return {name or kind: np.load(io.BytesIO(content), allow_pickle=False).ravel().tolist()}
    if kind == "json":
        text = content.decode("utf-8-sig")
        if isinstance(found := checked({name or kind: json.loads(text)}, text), BadRow):
            raise found
        return found[kind] if not name and isinstance(found[kind], dict) else found
    return {}

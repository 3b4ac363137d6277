"""A folder of images: `<class>/...`, `<split>/<class>/...`, or any layout with a table."""

import functools
import hashlib
import math
import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pyarrow as pa

from tpuflow.core import storage
from tpuflow.core.errors import InputError, suggest
from tpuflow.core.manifests import Manifest, fingerprint
from tpuflow.core.schema import KEPT, Schema, TableSchema
from tpuflow.data import images
from tpuflow.data.file_splits import unseen
from tpuflow.data.formats.contract import plain_name
from tpuflow.data.grouping import grouped
from tpuflow.data.sources.contract import Contents, Facts, Part, Request, Row
from tpuflow.data.sources.labels_table import Labelled, Labels
from tpuflow.data.splitting.keys import Key, hash_of
from tpuflow.data.splitting.names import USUAL_NAMES
from tpuflow.data.table.choice import known_column
from tpuflow.data.table.roles import Roles
from tpuflow.runs import listing, reuse
from tpuflow.runs.dataset import UNSPLIT
from tpuflow.runs.listing import Listed

PART_FILES = 2048
THREADS, AHEAD = 4, 64
THREAD_BYTES = 2**14  # in smaller files, most of the work is Python's, which threads only slow
_ADD_A_TABLE = "Add a table of files and labels with that column, or remove the setting."
_BESIDE = "beside an image; if its rows belong together, name it in data.group"
DRIFT = 0.5  # in the logarithm of the pixels: about a quarter of a side


class FirstSize(Manifest):
    FORMAT = "size"

    row: Schema


class Entry(NamedTuple):
    file: Listed
    told: Labelled


def contents(
    request: Request, pictures: Sequence[Listed], wanted: Schema | None, labels: Labels | None
) -> Contents:
    # In hash order, so that every block mixes the classes.
    files = sorted(pictures, key=lambda file: _hash(file.path))
    request.refuse_unused("names columns, and images are the only input", "input")
    if not labels:
        request.refuse_unused("is for tables, and these are images", "columns", "missing")
        request.refuse_roles(f"names a column, and these images have no table. {_ADD_A_TABLE}")
        request.refuse_roles(f"images are named by their paths. {_ADD_A_TABLE}", "id")
        if not request.predicting and (request.learns_tags or request.labels):
            raise InputError(
                "data.source: a folder gives an image one label. Add a table of files and labels."
            )
    splits, roles = _by_split(request, files, labels), labels.roles if labels else Roles()
    if {"validation", "test"} <= splits.keys():
        request.refuse_idle_time()
    row = wanted or _schema(request, [file.path for file in files[: images.SAMPLE]])
    if [column.kind for column in row.inputs.values()] != ["image"]:
        raise InputError(
            f"{request.key}: holds images, but the model reads {row.describe()}. "
            "Give it data like that it was trained on."
        )
    sample = _readable(request, [file.path for file in files[: images.SAMPLE]])
    depth = images.depth_for(request, {} if request.is_for_a_model else images.depths_of(sample))
    parts = []
    for split, entries in splits.items():
        label_of = dict(entries)
        for group in grouped(
            request, split, unseen(request, list(label_of)), lambda _: 1 / PART_FILES
        ):
            run = [Entry(file, label_of[file]) for file in group]
            name = fingerprint(
                [(listing.as_text(f.path), f.digest, repr(told)) for f, told in run], depth
            )
            reader = functools.partial(_read, request, run, row, depth)
            parts.append(Part(name, split, sum(file.size for file in group), reader))
    if labels and labels.rejected and not request.predicting:
        name = fingerprint([(found.id, found.error) for found in labels.rejected])
        parts.append(Part(name, "train", 0, functools.partial(iter, labels.rejected)))
    used = sum(map(len, splits.values())) + (labels.tables if labels else 0)
    return Contents(
        row,
        parts,
        files=used,
        kept=_kept(request, labels) if labels else pa.schema([]),
        table=TableSchema(pixels=depth.spans),
        left_out=dict.fromkeys(labels.unread if labels else (), _BESIDE),
        key_kind="group" if roles.group else "name",
        group=roles.group,
        time=roles.time,
        weight=roles.weight,
    )


def _kept(request: Request, labels: Labels) -> pa.Schema:
    for name, key in request.carried.items():
        known_column(key, name, labels.columns)
    named = set(map(plain_name, request.carried))
    others = [] if request.kept else [name for name in labels.carried if name not in named]
    return pa.schema({KEPT + name: pa.string() for name in (*request.carried, *others)})


def _hash(path: str) -> bytes:
    return hashlib.sha256(listing.as_text(path).encode()).digest()


def _split_folders(request: Request, paths: list[list[str]]) -> dict[str, str]:
    """Return the split of each top folder to read, or nothing where those are the classes."""
    tops = {path[0] for path in paths if len(path) > 1}
    if request.predicting:
        named = {UNSPLIT: request.split} if request.split else {}
    else:
        named = {split: name for split, name in request.data.splits if name}
    for split, name in named.items():
        if name not in tops:
            key = "predict.split" if request.predicting else f"data.splits.{split}"
            raise InputError(
                f"{key}: {request.location} has no folder {name!r}. {suggest(name, sorted(tops))}"
            )
    folders = {name: split for split, name in named.items()}
    if len(folders) < len(named):
        raise InputError("data.splits: two splits name the same folder. Give each its own.")
    if request.predicting:
        return folders
    usual = {
        top: split
        for split, names in USUAL_NAMES.items()
        for top in tops - set(folders)
        if top.lower() in names and split not in named
    }
    # A lone `train` among other folders is a class, as among vehicles, unless it holds classes.
    inside = [path for path in paths if usual.get(path[0]) == "train"]
    holds_classes = all(len(path) > 2 for path in inside) and len({p[1] for p in inside}) > 1
    if not named and not (inside and (holds_classes or len(usual) >= min(2, len(tops)))):
        return {}
    if not named and (others := sorted(tops - set(usual))):
        raise InputError(
            f"{request.key}: {request.location} has split folders beside {others[0]!r}. Move that "
            "out, or name the folders to use in data.splits, as in {train: train, test: test}."
        )
    return usual | folders


def _by_split(
    request: Request, files: list[Listed], labels: Labels | None
) -> dict[str, list[Entry]]:
    by_path = labels.by_path if labels else {}
    if labels and not request.predicting:  # an image that the table leaves out is passed over
        files = [file for file in files if file.path in by_path]
    is_told = not request.predicting and any(found.split for found in by_path.values())
    paths = [request.within_place(file.path).split("/") for file in files]
    folders = {} if is_told else _split_folders(request, paths)
    splits: dict[str, list[Entry]] = {}
    for file, (*names, _) in zip(files, paths, strict=True):
        split = UNSPLIT if request.predicting else "train"
        if folders:
            if not names or names[0] not in folders:
                continue
            split = folders[names.pop(0)]
        elif (request.predicting or request.is_one_split) and len(names) > 1:
            names = names[1:] if any(names[0].lower() in n for n in USUAL_NAMES.values()) else names
        # macOS spells accents apart from their letters; a class is the same either way.
        label = unicodedata.normalize("NFC", listing.as_text(names[0])) if names else None
        told = by_path.get(file.path, Labelled(None if labels else label))
        split = told.split if is_told and told.split else split
        splits.setdefault("train" if request.is_one_split else split, []).append(Entry(file, told))
    has_labels = labels or any(entry.told.label for entry in splits.get("train", ()))
    if not request.predicting and request.has_labels and not has_labels:
        raise InputError(
            f"{request.key}: the images to train on in {request.location} are in no class folder. "
            "Put each in a folder named for its class, or add a table of files and labels."
        )
    return splits


def _schema(request: Request, sample: list[str]) -> Schema:
    def measure() -> Schema:
        size = (side, side) if side else images.usual_size(_readable(request, sample))
        return Schema(inputs={"image": images.column_for(request, (*size, 3))})

    # A size that drifted with the sample would have every part prepared again.
    side, uri = (
        request.data.image_size,
        request.layout.finding(f"size-{fingerprint(request.location)}"),
    )
    if side:
        return measure()
    row, first = measure(), reuse.find(FirstSize, uri)
    if first and abs(math.log(first.row.inputs["image"].size / row.inputs["image"].size)) < DRIFT:
        return first.row
    FirstSize(row=row).write(uri)
    return row


def _readable(request: Request, paths: list[str]) -> Iterator[bytes]:
    for path in paths:
        try:
            yield storage.read(storage.join(request.folder, path))
        except (FileNotFoundError, PermissionError):
            continue


def _read(
    request: Request, entries: list[Entry], row: Schema, depth: images.Depth
) -> Iterator[Row]:
    """Threads hide a bucket's delay, and use more cores where there are few parts."""
    read = functools.partial(_row_of, request, row, depth)
    if storage.is_local(request.folder) and max(e.file.size for e in entries) < THREAD_BYTES:
        yield from map(read, entries)
        return
    with ThreadPoolExecutor(THREADS) as pool:
        for first in range(0, len(entries), AHEAD):
            yield from pool.map(read, entries[first : first + AHEAD])


def _row_of(request: Request, row: Schema, depth: images.Depth, entry: Entry) -> Row:
    [(name, column)], (file, told) = row.inputs.items(), entry
    text, label = told.id or listing.as_text(file.path), told.label
    made = functools.partial(Row, text, label, kept=dict(told.kept))
    if file.digest == listing.UNREADABLE:
        return made(error="the file cannot be opened")
    # Any other failure to read ends the step: a passing fault must not be stored as a bad row.
    content = listing.read_listed(request.folder, file)
    try:
        pixels, hashed = images.decode(content, column, depth, facts := Facts())
    except images.BadImage as error:
        return made(error=str(error))
    # So that neither another format nor macOS's spelling of accents changes its split.
    stem = unicodedata.normalize("NFC", posixpath.splitext(text)[0])
    key = Key(told.group or hash_of((told.id or stem).encode()), hashed, told.time)
    return made(key, {name: pixels}, weight=told.weight, facts=facts)

"""Numbers a recommender's ids, and notes what each user has seen, and what describes each id."""

import functools
import io
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tpuflow.core import columns, parquet_file, storage
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import Manifest, fingerprint
from tpuflow.core.progress import Progress
from tpuflow.core.schema import IDS, ITEM, NUMBERS, Schema, input_column
from tpuflow.data.blocks import Blocks
from tpuflow.models.tasks import id_index
from tpuflow.runs import reuse
from tpuflow.runs.reuse import Stamp

MAX_SEEN = 4096  # for each user. Beyond it, the most popular are kept: those would be offered
MERGED_AT_LEAST = 2**20


class Lookups(Manifest):
    FORMAT = "lookups"

    id_counts: tuple[int, ...]
    most_seen: int
    most_held_out: int = 0
    new_items: int = 0
    stamps: dict[str, Stamp] = {}


class _Tally:
    """Counts values, in memory that grows with the distinct ones."""

    def __init__(self) -> None:
        self._values, self._counts = np.zeros(0, np.uint64), np.zeros(0, np.int64)
        self._waiting, self._size = list[np.ndarray](), 0

    def add(self, values: np.ndarray) -> None:
        self._waiting.append(values)
        self._size += len(values)
        if self._size > max(MERGED_AT_LEAST, len(self._values)):
            self.result()

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct values in order, and their counts."""
        new, counts = np.unique(
            np.concatenate([self._values[:0], *self._waiting]), return_counts=True
        )
        self._waiting, self._size = [], 0
        places = np.searchsorted(self._values, new)
        is_known = places < len(self._values)
        is_known[is_known] = self._values[places[is_known]] == new[is_known]
        self._counts[places[is_known]] += counts[is_known]
        self._values = np.insert(self._values, places[~is_known], new[~is_known])
        self._counts = np.insert(self._counts, places[~is_known], counts[~is_known])
        return self._values, self._counts


def store_lookups(layout: Layout, row: Schema, splits: Mapping[str, Blocks]) -> dict[str, object]:
    """Return the fields of the preprocessing that describe them."""
    name = fingerprint(
        Lookups.FORMAT_VERSION, {split: shards.paths for split, shards in splits.items()}
    )
    if not (found := whole_lookups(layout, name)):
        found = _store(layout.lookups(name), row, splits)
        found.write(layout.lookups(name, "manifest.json"))
    return {"lookups": name, **found.model_dump(exclude={"stamps"})}


def whole_lookups(layout: Layout, name: str) -> Lookups | None:
    found = reuse.find(Lookups, layout.lookups(name, "manifest.json"))
    stamps = {layout.lookups(name, file): it for file, it in found.stamps.items()} if found else {}
    return None if reuse.changed(stamps) else found


def have_same_ids(folder: str, other: str) -> bool:
    """Whether embedding tables for the one fit the other."""

    def ids(place: str) -> list[pa.ChunkedArray]:
        names = (name for name in storage.children(place) if name.startswith("ids-"))
        files = (io.BytesIO(storage.read(storage.join(place, name))) for name in names)
        return [parquet_file.opened(file).read(use_threads=False)[id_index.HASH] for file in files]

    return ids(folder) == ids(other)


def _store(folder: str, row: Schema, splits: Mapping[str, Blocks]) -> Lookups:
    column, held_out = row.inputs[IDS], sorted(splits.keys() - {"train"})

    def blocks(doing: str, *more: str, split: str = "train") -> Iterator[tuple[np.ndarray, Any]]:
        meter = Progress(f"{doing}, rows", splits[split].rows)
        for block in range(len(splits[split].sizes)):
            rows = splits[split].read(block, [input_column(name) for name in (IDS, *more)])
            yield columns.to_numpy(rows, IDS, column), rows
            meter.advance(len(rows))

    stamps: dict[str, Stamp] = {}

    def write(file: str, table: dict[str, object]) -> None:
        pq.write_table(
            pa.table(table), content := io.BytesIO(), use_dictionary=False, write_page_checksum=True
        )
        stamps[file] = Stamp.written(storage.join(folder, file), content)

    tallies = [_Tally() for _ in column.names]
    for hashes, _ in blocks("counting ids"):
        for tally, column_hashes in zip(tallies, hashes.T, strict=True):
            tally.add(column_hashes)
    known = [tally.result() for tally in tallies]
    for number, (hashes, counts) in enumerate(known):
        write(id_index.ids_file(number), {id_index.HASH: hashes, id_index.COUNT: counts})

    (users, _), (items, counts) = known[:2]
    by_popularity = np.argsort(-counts, kind="stable")
    ranks, pairs = np.argsort(by_popularity).astype(np.uint64), _Tally()
    is_named, named, names = np.zeros(len(items), bool), [], []
    for hashes, rows in blocks("noting who has seen what", ITEM):
        user, item = np.searchsorted(users, hashes[:, 0]), np.searchsorted(items, hashes[:, 1])
        pairs.add(user.astype(np.uint64) << 32 | ranks[item])
        distinct, first = np.unique(item, return_index=True)
        named.append(distinct[~is_named[distinct]])
        names.append(rows[input_column(ITEM)].take(first[~is_named[distinct]]).combine_chunks())
        is_named[distinct] = True
    ordered = (
        pa.chunked_array(names).cast(pa.large_string()).take(np.argsort(np.concatenate(named)))
    )
    write(id_index.ITEMS_FILE, {id_index.NAME: ordered})

    distinct = pairs.result()[0]
    ends = np.searchsorted(distinct, np.arange(len(users) + 1, dtype=np.uint64) << 32)
    seen = (1 + by_popularity).astype(np.int32)[distinct.astype(np.uint32)]
    write(id_index.SEEN_FILE, {id_index.SEEN: pa.LargeListArray.from_arrays(ends, seen)})

    new = dict[int, str]()
    for split in held_out if row.item_features else ():
        for hashes, rows in blocks("finding new items", ITEM, split=split):
            is_new = id_index.rows_of(hashes[:, 1], items) == id_index.UNKNOWN
            spelled = rows[input_column(ITEM)].filter(is_new).to_pylist()
            new |= zip(hashes[is_new, 1].tolist(), spelled, strict=True)
    new_items = np.array(sorted(new), np.uint64)
    if new:
        new_names = pa.array([new[it] for it in new_items.tolist()], pa.large_string())
        write(id_index.NEW_ITEMS_FILE, {id_index.HASH: new_items, id_index.NAME: new_names})
    further = np.arange(len(items), len(items) + len(new))
    by_popularity, ranks = np.append(by_popularity, further), np.append(ranks, further.astype("u8"))

    in_catalogue = functools.partial(id_index.catalogue_rows, known=items, new=new_items)

    # Train comes last, so that it has the last word on the items that it knows.
    for side, names_of in enumerate((row.user_features, row.item_features)):
        size = 1 + (len(by_popularity) if side else len(users))
        features = {n: np.zeros(size, "i4" if n in column.names else "f4") for n in names_of}
        for split in [*held_out * side, "train"] if names_of else ():
            for hashes, rows in blocks("noting features", *{NUMBERS} & {*row.inputs}, split=split):
                at = in_catalogue(hashes[:, 1]) if side else id_index.rows_of(hashes[:, 0], users)
                for name, values in features.items():
                    values[at] = _feature(row, name, rows, hashes, known)
        if names_of:
            write(id_index.features_file(side), dict(features))

    # A model never learns from these, but must not offer them again either.
    later = [np.zeros((0, 2), np.uint64)]
    for split in held_out:
        for hashes, _ in blocks("noting what is held out", split=split):
            item = in_catalogue(hashes[:, 1])
            later.append(np.stack([hashes[:, 0], ranks[item - 1]], 1)[item != id_index.UNKNOWN])
    held = np.unique(np.concatenate(later), axis=0)
    had_users, starts = np.unique(held[:, 0], return_index=True)
    had_ends, had = np.append(starts, len(held)), (1 + by_popularity).astype(np.int32)[held[:, 1]]
    lists = pa.LargeListArray.from_arrays(had_ends, had)
    write(id_index.HELD_OUT_FILE, {id_index.HASH: had_users, id_index.SEEN: lists})
    most = min(MAX_SEEN, int(np.diff(ends).max()))
    most_held_out = min(MAX_SEEN, int(np.diff(had_ends).max(initial=0)))
    return Lookups(
        id_counts=tuple(len(hashes) for hashes, _ in known),
        most_seen=most,
        most_held_out=most_held_out,
        new_items=len(new),
        stamps=stamps,
    )


def _feature(
    row: Schema, name: str, rows: pa.Table, hashes: np.ndarray, known: list[Any]
) -> np.ndarray:
    """A category's row in its table, or a number."""
    if name in (names := row.inputs[IDS].names):
        return id_index.rows_of(hashes[:, names.index(name)], known[names.index(name)][0])
    numbers = row.inputs[NUMBERS]
    return columns.to_numpy(rows, NUMBERS, numbers)[:, numbers.names.index(name)]

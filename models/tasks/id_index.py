"""A recommender's ids and what each user has seen, which may be far too many for a manifest.

A table's row 0 stands for every id that training did not meet. The others follow their hashes.
The catalogue of items has the same rows, and then those of the new items, which train lacks.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

HASH, COUNT, NAME, SEEN = "hash", "count", "name", "seen"
ITEMS_FILE, SEEN_FILE, HELD_OUT_FILE = "items.parquet", "seen.parquet", "held-out.parquet"
NEW_ITEMS_FILE = "new-items.parquet"
USER, ITEM = 0, 1  # their places among the columns of ids
UNKNOWN = 0


def ids_file(column: int) -> str:
    return f"ids-{column}.parquet"


def features_file(side: int) -> str:
    """It has the catalogue's rows, or for users those of their table."""
    return f"features-{side}.parquet"


def rows_of(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`known` is sorted."""
    if not len(known):
        return np.full(len(hashes), UNKNOWN, np.int32)
    places = np.searchsorted(known, hashes) % len(known)
    return np.where(known[places] == hashes, places + 1, UNKNOWN).astype(np.int32)


def catalogue_rows(hashes: np.ndarray, known: np.ndarray, new: np.ndarray) -> np.ndarray:
    """`known` are the items of train, and `new` the others. Both are sorted."""
    later = rows_of(hashes, new)
    return np.where(later != UNKNOWN, len(known) + later, rows_of(hashes, known))


class IdIndex:
    def __init__(self, read: Callable[[str], pa.Table], columns: int, has_new: bool) -> None:
        self._read, self._has_new = read, has_new
        self._features = dict[int, pa.Table]()
        self._hashes = [read(ids_file(n))[HASH].to_numpy() for n in range(columns)]
        self._counts = np.append(np.int64(1), read(ids_file(ITEM))[COUNT].to_numpy())
        self._total = self._counts.sum()

    def rows(self, hashes: np.ndarray, columns: Sequence[int] = ()) -> np.ndarray:
        """`columns` are those that `hashes` has, if not the first ones."""
        each = zip(hashes.T, columns or range(len(hashes.T)), strict=True)
        return np.stack([rows_of(of_column, self._hashes[n]) for of_column, n in each], 1)

    def in_catalogue(self, hashes: np.ndarray) -> np.ndarray:
        new = self._new[HASH].to_numpy() if self._has_new else hashes[:0]
        return catalogue_rows(hashes, self._hashes[ITEM], new)

    def features(self, side: int, name: str) -> np.ndarray:
        if side not in self._features:
            self._features[side] = self._read(features_file(side)).combine_chunks()
        return self._features[side][name].to_numpy()

    def shares(self, items: np.ndarray) -> np.ndarray:
        """Of the train split's rows."""
        return self._counts[items] / self._total

    def names(self, items: np.ndarray) -> pa.Array:
        return self._names.take(items - 1).cast(pa.string())

    def seen(self, users: np.ndarray, most: int) -> np.ndarray:
        """Return the items of each user in train, padded with `UNKNOWN`."""
        return _listed(self._seen, users, most)

    def held_out(self, hashes: np.ndarray, most: int) -> np.ndarray:
        """The same for validation and test, which also have users that train has not."""
        users, lists = self._held_out
        return _listed(lists, rows_of(hashes, users), most)

    @functools.cached_property
    def _names(self) -> pa.Array:
        tables = [self._read(ITEMS_FILE), *([self._new] if self._has_new else [])]
        return pa.concat_arrays([table[NAME].combine_chunks() for table in tables])

    @functools.cached_property
    def _new(self) -> pa.Table:
        return self._read(NEW_ITEMS_FILE).combine_chunks()

    @functools.cached_property
    def _seen(self) -> pa.Array:
        return self._read(SEEN_FILE)[SEEN].combine_chunks()

    @functools.cached_property
    def _held_out(self) -> tuple[np.ndarray, pa.Array]:
        table = self._read(HELD_OUT_FILE)
        return table[HASH].to_numpy(), table[SEEN].combine_chunks()


def _listed(lists: pa.Array, users: np.ndarray, most: int) -> np.ndarray:
    ends, items = lists.offsets.to_numpy(), lists.values.to_numpy()
    places = ends[np.maximum(users - 1, 0), None] + np.arange(most)
    return np.where(places < ends[users, None], items[places % len(items)], UNKNOWN)

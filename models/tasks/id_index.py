"""A recommender's ids and what each user has seen, which may be far too many for a manifest.

A table's row 0 stands for every id that training did not meet. The others follow their hashes.
"""

import functools
from collections.abc import Callable

import numpy as np
import pyarrow as pa

HASH, COUNT, NAME, SEEN = "hash", "count", "name", "seen"
ITEMS_FILE, SEEN_FILE, HELD_OUT_FILE = "items.parquet", "seen.parquet", "held-out.parquet"
USER, ITEM = 0, 1  # their places among the columns of ids
UNKNOWN = 0


def ids_file(column: int) -> str:
    return f"ids-{column}.parquet"


def rows_of(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`known` is sorted."""
    if not len(known):
        return np.full(len(hashes), UNKNOWN, np.int32)
    places = np.searchsorted(known, hashes) % len(known)
    return np.where(known[places] == hashes, places + 1, UNKNOWN).astype(np.int32)


class IdIndex:
    def __init__(self, read: Callable[[str], pa.Table], columns: int) -> None:
        self._read = read
        self._hashes = [read(ids_file(n))[HASH].to_numpy() for n in range(columns)]
        self._counts = np.append(np.int64(1), read(ids_file(ITEM))[COUNT].to_numpy())
        self._total = self._counts.sum()

    def rows(self, hashes: np.ndarray) -> np.ndarray:
        return np.stack(
            [rows_of(column_hashes, self._hashes[n]) for n, column_hashes in enumerate(hashes.T)], 1
        )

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
        return self._read(ITEMS_FILE)[NAME].combine_chunks()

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

"""Reads a prepared dataset's shards, a block at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tpuflow.core.layout import Layout
from tpuflow.core.mixing import permutation
from tpuflow.data.prefetch import read_ahead
from tpuflow.data.shard_reader import ShardReader
from tpuflow.runs.dataset import READERS, Shard


class Blocks:
    """One split's row groups, numbered across its shards."""

    def __init__(self, layout: Layout, shards: Sequence[Shard]) -> None:
        self.paths = [shard.path for shard in shards]
        self._uris = [layout.shards(shard.path) for shard in shards]
        sizes = [np.diff([*range(0, s.rows, s.block_rows), s.rows]) for s in shards]
        self._first = np.cumsum([0, *map(len, sizes)])
        self.sizes = np.concatenate([np.zeros(0, np.int64), *sizes])
        self._starts = np.concatenate([[0], np.cumsum(self.sizes)])
        self.rows = int(self._starts[-1])
        self._reader = ShardReader()

    def read(self, block: int, columns: list[str] | None = None) -> pa.Table:
        shard = int(np.searchsorted(self._first, block, side="right")) - 1
        return self._reader.read(self._uris[shard], int(block - self._first[shard]), columns)

    def by_shard(self, columns: list[str]) -> Iterator[pa.Table]:
        """For a few small columns of every row, which would take far longer block by block."""
        return read_ahead(lambda uri: self._reader.read(uri, None, columns), self._uris, READERS)

    def has(self, column: str) -> bool:
        return column in self._reader.column_names(self._uris[0])

    def batches(self, start: int, stop: int, size: int) -> Iterator[pa.Table]:
        """Yield the rows from `start` to `stop` in order, `size` at a time."""
        first, last = np.searchsorted(self._starts, [start, stop - 1], side="right") - 1
        blocks = range(first, last + 1) if start < stop else range(0)
        held: pa.Table | None = None
        for block, whole in zip(blocks, read_ahead(self.read, blocks), strict=True):
            rows = whole.slice(start - self._starts[block], stop - start)
            start += len(rows)
            held = rows if held is None else pa.concat_tables([held, rows])
            while len(held) >= size:
                yield held.slice(0, size)
                held = held.slice(size)
        if held:
            yield held


class Sample(Blocks):
    """At most `rows` rows from all over a split, which may be sorted."""

    MAX_BLOCKS = 128

    def __init__(self, whole: Blocks, rows: int) -> None:
        self._whole, count = whole, len(whole.sizes)
        is_all = whole.rows <= rows
        enough = max(self.MAX_BLOCKS, 2 * count * rows // max(1, whole.rows))
        self._blocks = np.sort(permutation(count)[: count if is_all else enough])
        ends = np.cumsum(whole.sizes[self._blocks])
        self._starts = np.append(0, ends if is_all else ends * min(rows, ends[-1]) // ends[-1])
        self._blocks = self._blocks[np.diff(self._starts) > 0]
        self._starts = np.unique(self._starts)
        self.sizes, self.rows = np.diff(self._starts), int(self._starts[-1])

    def read(self, block: int, columns: list[str] | None = None) -> pa.Table:
        rows = self._whole.read(int(self._blocks[block]), columns)
        return rows.take(np.sort(permutation(len(rows), block)[: self.sizes[block]]))

    def whole(self, columns: list[str] | None) -> pa.Table:
        blocks = range(len(self.sizes))
        return pa.concat_tables(read_ahead(lambda block: self.read(block, columns), blocks))

"""Reads a prepared dataset's shards, a block at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tpuflow.core import parquet_file, storage
from tpuflow.core.errors import TpuflowError
from tpuflow.core.layout import Layout
from tpuflow.core.mixing import permutation
from tpuflow.runs.dataset import READERS, Shard


@contextlib.contextmanager
def _opened(uri: str) -> Iterator[pq.ParquetFile]:
    try:
        with storage.open_file(uri) as file:
            yield parquet_file.opened(file)
    except (OSError, pa.ArrowInvalid) as error:
        raise TpuflowError(
            f"Cannot read the prepared shard {uri}: {error}. If it is damaged, running again "
            "prepares it anew."
        ) from None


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

    def read(self, block: int, columns: list[str] | None = None) -> pa.Table:
        shard = int(np.searchsorted(self._first, block, side="right")) - 1
        with _opened(self._uris[shard]) as parquet:
            group = int(block - self._first[shard])
            return parquet.read_row_group(group, columns, use_threads=False)

    def by_shard(self, columns: list[str]) -> Iterator[pa.Table]:
        """For a few small columns of every row, which would take far longer block by block."""

        def read(uri: str) -> pa.Table:
            with _opened(uri) as parquet:
                return parquet.read(columns, use_threads=False)

        with ThreadPoolExecutor(READERS) as pool:
            for start in range(0, len(self._uris), READERS):
                yield from pool.map(read, self._uris[start : start + READERS])

    def has(self, column: str) -> bool:
        with _opened(self._uris[0]) as parquet:
            return column in parquet.schema_arrow.names

    def batches(self, start: int, stop: int, size: int) -> Iterator[pa.Table]:
        """Yield the rows from `start` to `stop` in order, `size` at a time."""
        block = int(np.searchsorted(self._starts, start, side="right")) - 1
        held: pa.Table | None = None
        while start < stop:
            rows = self.read(block).slice(start - self._starts[block], stop - start)
            start, block = start + len(rows), block + 1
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
        with ThreadPoolExecutor(READERS) as pool:
            blocks = pool.map(lambda block: self.read(block, columns), range(len(self.sizes)))
            return pa.concat_tables(blocks)

"""A prepared dataset: a manifest of Parquet shards, and reading it a block at a time."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tpuflow.core import reuse, storage
from tpuflow.core.errors import TpuflowError
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import Manifest, Record, fingerprint
from tpuflow.core.mixing import permutation
from tpuflow.core.reuse import Stamp
from tpuflow.core.schema import Preprocessing

UNSPLIT = "all"  # the one split of a source that is only predicted
READERS = 8


class Shard(Record):
    path: str  # under the storage's shards
    rows: int
    block_rows: int  # of every row group but the last
    stamp: Stamp | None = None


class Card(Record):
    """What a person should know about the data."""

    classes: dict[str, dict[str, int]] = {}  # by split, of the most frequent
    columns: dict[str, str] = {}  # what became of each that is learnt from
    left_out: dict[str, str] = {}  # the other columns, with the reason
    repeated_id: str = ""  # one that several rows have
    copies: dict[str, int] = {}  # of 0.1.0, by split: rows whose inputs are also in train
    copies_are_sampled: bool = False
    splits: str = ""  # how they were made
    rejected: tuple[tuple[str, str], ...] = ()  # the first few, with their reasons
    warnings: tuple[str, ...] = ()  # which every run that uses the data repeats


class Splitting(Record):
    """What decided the splits, so that the rows fall alike when another model reads them."""

    compared: tuple[str, ...] = ()  # the columns in which copies are equal
    by_chance: bool = False
    keys_are_groups: bool = False  # as scaffolds and shared ids are too
    has_group: bool = False


class Dataset(Manifest):
    FORMAT = "dataset"

    preprocessing: Preprocessing
    splits: dict[str, tuple[Shard, ...]]
    rejected: int = 0  # rows that could not be read
    ignored: int = 0  # files that are not data
    counts: dict[str, dict[str, int]] = {}  # by split: documents and tokens, where rows are packed
    card: Card = Card()
    splitting: Splitting | None = None  # None where shards have no keys
    drafts: tuple[str, ...] = ()  # parts as they were first prepared, which a grown source reuses
    unlearnt: int = 0  # rows that ask not to be learnt

    def rows(self, split: str) -> int:
        return sum(shard.rows for shard in self.splits.get(split, ()))

    def source_rows(self, split: str) -> int:
        return self.counts.get(split, {}).get("documents", self.rows(split))

    def shard_folders(self) -> set[str]:
        own = (shard.path.split("/")[0] for each in self.splits.values() for shard in each)
        return {*own, *self.drafts}

    def identity(self, split: str) -> str:
        return fingerprint([shard.path for shard in self.splits.get(split, ())])


def are_whole(layout: Layout, shards: Iterable[Shard]) -> bool:
    return not reuse.changed({layout.shards(shard.path): shard.stamp for shard in shards})


def dataset_uri(layout: Layout, name: str) -> str:
    return layout.dataset(name, "manifest.json")


@contextlib.contextmanager
def _opened(uri: str) -> Iterator[pq.ParquetFile]:
    try:
        with storage.open_file(uri) as file:
            yield pq.ParquetFile(file, page_checksum_verification=True)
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

    def whole(self, columns: list[str]) -> pa.Table:
        with ThreadPoolExecutor(READERS) as pool:
            blocks = pool.map(lambda block: self.read(block, columns), range(len(self.sizes)))
            return pa.concat_tables(blocks)

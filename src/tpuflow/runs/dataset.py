"""A prepared dataset: a manifest of Parquet shards, and reading it a block at a time."""

from collections.abc import Iterable

from tpuflow.core.layout import Layout
from tpuflow.core.manifests import Manifest, Record, fingerprint
from tpuflow.core.schema import Preprocessing
from tpuflow.runs import reuse
from tpuflow.runs.reuse import Stamp

UNSPLIT = "all"  # the one split of a source that is only predicted
READERS = 8


class Shard(Record):
    path: str  # under the storage's shards
    rows: int
    block_rows: int  # of every row group but the last
    stamp: Stamp | None = None
    source: int | None = 0  # its place in a mixture. None for held-out files from elsewhere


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
    span: str = ""  # of the times that are kept, where the run's window has left out rows

    def rows(self, split: str) -> int:
        return sum(shard.rows for shard in self.splits.get(split, ()))

    def by_source(self, split: str, count: int) -> list[list[Shard]]:
        """The shards of each source of a mixture."""
        return [[it for it in self.splits.get(split, ()) if it.source == n] for n in range(count)]

    def source_rows(self, split: str) -> int:
        return self.counts.get(split, {}).get("documents", self.rows(split))

    def shard_folders(self) -> set[str]:
        folders = (shard.path.split("/")[0] for each in self.splits.values() for shard in each)
        return {*folders, *self.drafts}

    def identity(self, split: str) -> str:
        return fingerprint([shard.path for shard in self.splits.get(split, ())])


def are_whole(layout: Layout, shards: Iterable[Shard]) -> bool:
    return not reuse.changed({layout.shards(shard.path): shard.stamp for shard in shards})


def dataset_uri(layout: Layout, name: str) -> str:
    return layout.dataset(name, "manifest.json")

"""What a kind of source must offer: a fingerprint, and its rows in parts."""

import datetime
import functools
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from tpuflow.config import sources
from tpuflow.config.dates import Window
from tpuflow.config.settings import DataSettings, Settings
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import fingerprint
from tpuflow.core.schema import Framing, Schema, TableSchema
from tpuflow.data.folder_formats import partitions_above
from tpuflow.data.formats.contract import Batch, Opened, plain_name
from tpuflow.data.processors import processor_for
from tpuflow.data.splitting.keys import Key, KeyKind, Keys
from tpuflow.data.splitting.names import usual_split
from tpuflow.models.catalogue import task_entry
from tpuflow.runs.dataset import Splitting
from tpuflow.runs.listing import folder_of

if TYPE_CHECKING:
    from tpuflow.data.processors.contract import Processor

Item = TypeVar("Item")
# Whether a library that needs no GIL does most of a part's work, on one core or on all of them.
Native = Literal["", "one core", "all cores"]
# By column, what its values have shown of how they are written, each with an example.
Facts = dict[str, dict[str, str]]
EMPTY = "(empty)"  # in place of a column's name: the files that have no row


@dataclass(frozen=True)
class Request:
    """A source, and what it is read for."""

    key: str  # the setting that names it
    location: str
    data: DataSettings
    layout: Layout
    processor: "Processor"
    tokenizer: str = ""  # its fingerprint, where the task reads text
    split: str | None = None  # None to train on it; else what to predict, where "" is the default
    task: str = "classify"
    kept: tuple[str, ...] = ()  # columns to pass through to the predictions
    sliced: tuple[str, ...] = ()  # and those that the metrics are given by
    labels: tuple[str, ...] = ()  # where there are several. `data.label` is then the first
    separator: str = ""  # of tags
    seen: str = ""  # a listing of files to pass over
    allows_none: bool = False  # as when nothing has come in since the last run
    is_for_a_model: bool = False  # that exists, and so has decided how rows are read
    table: TableSchema | None = None  # of that model
    facts: Facts | None = None  # that all of the source has shown, once it has been read
    longest: int = 0  # the tokens that rows may grow to, where data.length was left to the data
    liked_above: float | None = None
    framing: Framing | None = None
    like: Splitting | None = None  # that of the same rows, as another model reads them
    places: tuple[str, ...] = ()  # where the source lists several. `location` holds them all
    date: datetime.date | None = None
    window: Window | None = None
    is_one_split: bool = False  # whatever its files are called
    without: frozenset[str] = frozenset()  # the URIs of files that are held out

    @classmethod
    def to_train(cls, settings: Settings, tokenizer: str = "") -> "Request":
        data, predict, layout = settings.data, settings.predict, Layout(settings.storage)
        task, processor = settings.task, processor_for(settings.model.name, settings.task)
        kept = predict.columns if processor.is_tabular and not predict.source else ()
        labels = data.labels if data.labels[1:] else ()
        data = data.model_copy(update={"label": labels[0]}) if labels else data
        key = "data.mixture" if data.mixture else "data.source"
        request = cls(key, "", data, layout, processor, tokenizer, None, task, kept)
        sliced, separator = settings.evaluate.by, settings.task_options.separator
        request = replace(request, sliced=sliced, labels=labels, separator=separator)
        return request.at(data.mixture[0].source if data.mixture else data.source)

    @classmethod
    def to_predict(cls, settings: Settings, tokenizer: str = "") -> "Request":
        predict = settings.predict
        return replace(
            cls.to_train(settings, tokenizer),
            key="predict.source",
            split=predict.split,
            kept=predict.columns,
            sliced=(),
            allows_none=predict.incremental,
        ).at(predict.source)

    def at(self, source: str) -> "Request":
        if len(places := sources.entries(source)) == 1:
            return replace(self, location=source, places=())
        return replace(self, location=sources.common_folder(places), places=tuple(places))

    def prefix_of(self, place: str) -> str:
        """How the paths of one place's files start."""
        return f"{folder_of(place).removeprefix(self.folder)}/".lstrip("/")

    def within_place(self, path: str) -> str:
        """A file's path without that prefix, unless that names a split."""
        starts = (path[: at + 1] for at in range(len(path) - 1, 0, -1) if path[at] == "/")
        prefix = next((start for start in starts if start in self._prefixes), "")
        name = posixpath.basename(prefix.rstrip("/"))
        return f"{name}/" * bool(name and usual_split(name)) + path.removeprefix(prefix)

    @functools.cached_property
    def _prefixes(self) -> set[str]:
        return set(map(self.prefix_of, self.places))

    @property
    def predicting(self) -> bool:
        return self.split is not None

    @property
    def learns_numbers(self) -> bool:
        return task_entry(self.task).learns_numbers

    @property
    def learns_tags(self) -> bool:
        return task_entry(self.task).learns_tags

    @property
    def carried(self) -> dict[str, str]:
        """The columns that are stored as they are, each with the setting that names it."""
        kept = dict.fromkeys(self.kept, "predict.columns")
        more = (name for name in self.sliced if plain_name(name) not in map(plain_name, kept))
        return kept | dict.fromkeys(more, "evaluate.by")

    @property
    def has_labels(self) -> bool:
        is_needed = not self.task or task_entry(self.task).needs_labels
        return self.processor.is_tabular and bool(is_needed or self.data.label)

    @functools.cached_property
    def folder(self) -> str:
        return folder_of(self.location)

    @functools.cached_property
    def is_one_file(self) -> bool:
        return storage.is_file(self.location)

    def refuse_roles(self, why: str, *keys: str) -> None:
        for key in () if self.predicting else keys or ("group", "time", "weight"):
            if getattr(self.data, key) not in ("", "none"):
                raise InputError(f"data.{key}: {why}")

    def refuse_idle_time(self) -> None:
        """For a source that gives all three splits."""
        if not self.data.window_days:
            self.refuse_roles("the source gives its own validation and test. Remove it.", "time")

    def refuse_unused(self, why: str, *keys: str) -> None:
        """Rows to predict may come in another kind of source than the settings were made for."""
        for key in () if self.predicting else keys:
            if getattr(self.data, key) != getattr(DataSettings(), key):
                raise InputError(f"data.{key}: {why}. Remove it.")

    def refuse_file_settings(self, source: str) -> None:
        self.refuse_unused(f"is for files, and not for {source}", "columns", "encoding", "sheet")

    @property
    def partitions(self) -> dict[str, str | None]:
        return partitions_above(self.folder)

    @property
    def headers(self) -> tuple[tuple[str, ...], ...]:
        """The names that a CSV file without a header may have. Rows to predict need no label."""
        names, label = self.data.columns, plain_name(self.data.label)
        labels = [label, *map(plain_name, self.labels)] if label else ["label", "target", "class"]
        others = tuple(name for name in names if plain_name(name) not in labels)
        return (names, others)[: 1 + self.predicting] if names else ()

    @property
    def reading(self) -> object:
        """All that decides, beside its bytes, which cells a file gives."""
        return (
            self.data.encoding,
            self.data.sheet and (self.data.sheet, self.predicting),
            self.headers,
            self.partitions,
            self.is_one_file,
            self.processor.packs,
        )


def join_facts(into: Facts, more: Mapping[str, Mapping[str, str]]) -> Facts:
    for column, facts in more.items():
        into[column] = {**facts, **into.get(column, {})}
    return into


@dataclass(frozen=True)
class Row:
    id: str
    label: str | None
    key: Key = Key()
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    error: str | None = None
    lost_bytes: int = 0  # where it stands for a file whose rows cannot be counted
    weight: float = 1
    kept: Mapping[str, str | None] = field(default_factory=dict)  # by plain names
    is_unlearnt: bool = False  # as it asks
    only_tells: bool = False  # its facts, and stands for no row
    # A row that packs documents knows its split, has no label, and counts what it holds.
    split: str | None = None
    members: Sequence[Key] = ()
    counts: Mapping[str, int] = field(default_factory=dict)
    facts: Facts = field(default_factory=dict)


class Rows(NamedTuple):
    """Many at once, with the columns of a shard."""

    table: pa.Table
    keys: Keys
    facts: Facts


@dataclass(frozen=True)
class Part:
    """Rows that are prepared together, and reused for as long as their fingerprint holds."""

    fingerprint: str
    split: str  # as the source gives it
    size: int  # about how many bytes it reads
    read: Callable[[], Iterator[Any]]  # gives each as a `Row`, many as `Rows`, or documents to pack
    native: Native = ""
    source: int | None = 0  # its place in a mixture. None for held-out files from elsewhere


@dataclass(frozen=True)
class Contents:
    row: Schema
    parts: Sequence[Part]
    classes: tuple[str, ...] = ()  # where the source declares them
    files: int = 0  # how many are read
    ignored: int = 0  # and how many are not
    kept: pa.Schema = field(default_factory=lambda: pa.schema([]))
    left_out: Mapping[str, str] = field(default_factory=dict)  # columns, with the reason
    table: TableSchema | None = None
    warnings: Sequence[str] = ()
    key_kind: KeyKind = "name"
    numbers_repeats: bool = False  # where rows that differ may have one key
    compared: tuple[str, ...] = ()  # the columns in which copies are equal
    group: str = ""  # the columns with these roles, if any
    time: str = ""
    weight: str = ""


class Records(NamedTuple):
    batches: Iterator[Batch]
    plain_text: Opened | None = None  # where it is a file of that, and need not be read by line


class InputSplit(Protocol):
    """Some consecutive raw records of any source."""

    @property
    def name(self) -> str:
        """Starts the ids of its rows."""

    @property
    def identity(self) -> Any:
        """Changes with its records."""

    @property
    def size(self) -> int:
        """In bytes, roughly."""

    def read(
        self, request: Request, reader: Callable[[Records], Iterable[Item]]
    ) -> Iterator[Item | Row]:
        """Yield what `reader` makes of it. A row with an error stands for what cannot be read."""


Divided = Mapping[str, Sequence[list[InputSplit]]]  # by the source's split, those of each part


def parts_of(
    divided: Divided,
    how: object,
    read: Callable[[list[InputSplit]], Iterator[Any]],
    native: Native = "",
) -> list[Part]:
    """`how` is all that decides what `read` makes of the records."""
    return [
        Part(
            fingerprint([each.identity for each in part], how),
            split,
            sum(each.size for each in part),
            functools.partial(read, part),
            native,
        )
        for split, parts in divided.items()
        for part in parts
    ]


def count_files(divided: Divided) -> int:
    return len({each.name for parts in divided.values() for part in parts for each in part})


class Source(Protocol):
    """A module with these two functions."""

    def snapshot(self, request: Request) -> str:
        """Return a fingerprint of what the source holds now, or refuse it."""

    def contents(self, request: Request, snapshot: str, wanted: Schema | None) -> Contents:
        """Open a snapshot. `wanted` is what an existing model reads; else the source says."""

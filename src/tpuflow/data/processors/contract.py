"""What a processor does. The same one serves the prepare step, prediction in memory and serving."""

import abc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from tpuflow.config.settings import DataSettings, PredictSettings
from tpuflow.core.errors import InputError
from tpuflow.core.schema import Preprocessing, Schema
from tpuflow.data import file_parts, formats
from tpuflow.data.blocks import Blocks
from tpuflow.data.formats.contract import Batch
from tpuflow.data.sources.contract import Contents, Divided, Facts, Request
from tpuflow.data.splitting.keys import Place
from tpuflow.models.spec import ModelSpec
from tpuflow.runs.dataset import Card
from tpuflow.runs.listing import Listed

ROW_FORMATS = (
    formats.DELIMITED,
    formats.JSON,
    "parquet",
    "tfrecord",
    "webdataset",
    formats.WORKBOOK,
)
OnlineReader = Callable[[Batch], pa.Table]  # from records to the columns of a shard


class Declared(NamedTuple):
    """What a source says of its own fields, as TFDS does."""

    inputs: Sequence[str]
    label: str
    others: Sequence[str]  # that are neither
    texts: Sequence[str]  # of all three, those that hold text
    categories: Sequence[str]


class Prepared(NamedTuple):
    """The shards that are there to fit on. All are by split."""

    blocks: Mapping[str, Blocks]
    labels: Mapping[str, Counter[str]]
    counts: Mapping[str, Counter[str]]  # of what packed rows hold


@dataclass(frozen=True)
class Processor(abc.ABC):
    name: str

    settings: ClassVar[tuple[str, ...]] = ()  # under `data`, beside the common ones
    tokenizer: ClassVar[str] = ""  # the default, where it has one
    length: ClassVar[int] = 0  # the default
    longest: ClassVar[int] = 0  # that the default length grows to, if the data needs it
    is_tabular: ClassVar[bool] = False  # with columns and labels. Else the data is its own label
    packs: ClassVar[bool] = False  # several documents into a row
    can_score: ClassVar[bool] = False  # rows like those of training, beside answering others
    keeps_shapes: ClassVar[bool] = False  # of a custom source's arrays. Else they are flat
    # The files of a folder that are its data, and how to say so.
    file_formats: ClassVar[tuple[str, ...]] = ROW_FORMATS
    reads_images: ClassVar[bool] = False
    usual_files: ClassVar[str] = (
        "files that end in .csv, .tsv, .xlsx, .jsonl, .json, .parquet, .tfrecord or .tar"
    )

    @property
    def identity(self) -> str:
        return self.name

    # What needs no fitting, and is stored in shards

    @abc.abstractmethod
    def contents(self, request: Request, divided: Divided, wanted: Schema | None) -> Contents:
        """Return the parts that give rows. `wanted` is what an existing model reads."""

    def of_files(
        self, request: Request, files: Sequence[Listed], wanted: Schema | None
    ) -> Contents:
        return self.contents(request, file_parts.divided(request, files), wanted)

    def with_declared(self, data: DataSettings, declared: Declared) -> DataSettings:
        """Fill in the settings that were left open."""
        return data

    def row(self, request: Request) -> Schema:
        """For text, whose arrays follow from the settings alone."""
        raise NotImplementedError

    def packed(
        self, request: Request, row: Schema, found: Iterator[Any], place: Place, facts: Facts
    ) -> Iterator[Any]:
        """From what a part reads to rows. `place` gives splits, and `facts` learns of lengths."""
        return found

    # What is fitted on train. `models/tasks/inputs.py` applies it on the device.

    def fit(
        self, request: Request, contents: Contents, prepared: Prepared
    ) -> tuple[Preprocessing, Card]:
        return Preprocessing(row=contents.row, classes=(), table=contents.table), Card()

    def inherited(self, earlier: Preprocessing) -> Preprocessing | None:
        """Return how `model.init_from` reads rows, if new ones must be read so too."""
        return None

    # Prediction

    def row_to_predict(self, predict: PredictSettings, spec: ModelSpec) -> Schema:
        return spec.preprocessing.row

    def online(self, request: Request, row: Schema) -> OnlineReader:
        """Return what reads a request's records into rows for the model, from any thread."""
        raise InputError(
            f"A model that reads {self.name} cannot be served. Use the predict pipeline."
        )

    def main_field(self, data: DataSettings, row: Schema) -> str:
        """The one that a bare value stands for."""
        name, column = next(iter(row.inputs.items()))
        return column.sources[0] if column.names else name

"""Runs a user's processor. Labels, ids and splits are read from the table as for any other."""

import dataclasses
import functools
import itertools
import threading
from collections import UserDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tpuflow.config.settings import DataSettings
from tpuflow.core import columns, custom_processor, user_code
from tpuflow.core.custom_processor import KEY
from tpuflow.core.errors import InputError
from tpuflow.core.schema import LABEL, Column, Kind, Preprocessing, Schema, input_column
from tpuflow.data import hashing
from tpuflow.data.blocks import Sample
from tpuflow.data.fitting import SAMPLE_ROWS, SAMPLE_VALUES
from tpuflow.data.formats.contract import BadRow, Batch, plain_name
from tpuflow.data.processors.contract import Declared, OnlineReader, Prepared
from tpuflow.data.processors.tabular import Tabular
from tpuflow.data.sources.contract import Contents, Divided, Records, Request
from tpuflow.data.table import choice
from tpuflow.data.table.encoding import Encoded, Encoder
from tpuflow.data.table.survey import Survey
from tpuflow.models.contracts import MASK
from tpuflow.runs.dataset import Card

TRIED_ROWS, MAX_FITTED_VALUES = 1000, 2**20
Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Custom(Tabular):
    divided: Divided | None = None  # whose first row that can be encoded decides the shapes

    keeps_shapes = True

    @property
    def identity(self) -> str:
        return f"{self.name} {custom_processor.code_of(self.name)}"

    def contents(self, request: Request, divided: Divided, wanted: Schema | None) -> Contents:
        why = f"{self.name} alone decides how a row is read"
        request.refuse_unused(why, "input", "ignore", "image_size")
        if wanted and wanted.processor != self.name:
            raise InputError(f"{KEY}: the model was trained without {self.name}. Remove that.")
        if wanted:
            custom_processor.checked(wanted)
        return Tabular.contents(
            dataclasses.replace(self, divided=divided), request, divided, wanted
        )

    def with_declared(self, data: DataSettings, declared: Declared) -> DataSettings:
        return super().with_declared(data, declared._replace(inputs=(), categories=()))

    def choose(self, request: Request, survey: Survey) -> tuple[Schema, dict[str, str]]:
        label, why = choice.label_of(request, survey), "there is none"
        processor = custom_processor.opened(self.name)
        for record in itertools.islice(self._records(request), TRIED_ROWS):
            try:
                arrays = _encoded(processor, record, (label, *request.labels))
            except BadRow as error:
                why = str(error)
                continue
            if taken := arrays.keys() & {MASK, *[LABEL] * request.has_labels}:
                raise InputError(
                    f"{KEY}: tpuflow gives `{min(taken)}`, so rename that of {self.name}."
                )
            inputs = {n: Column(kind=_kind(it), shape=it.shape) for n, it in arrays.items()}
            code = custom_processor.code_of(self.name)
            return Schema(inputs=inputs, label=label, processor=self.name, processor_code=code), {}
        raise InputError(f"{KEY}: {self.name} can encode none of the first rows: {why}")

    def sources(self, request: Request, survey: Survey, row: Schema) -> dict[str, tuple[str, ...]]:
        return dict.fromkeys(row.inputs, ())

    def encoder(self, request: Request, row: Schema) -> Encoder:
        return functools.partial(_encode, custom_processor.checked(row), row, request.predicting)

    def online(self, request: Request, row: Schema) -> OnlineReader:
        read, one_at_a_time = super().online(request, row), threading.Lock()

        def locked(batch: Batch) -> Any:
            with one_at_a_time:  # a user's `encode` need not be thread-safe
                return read(batch)

        return locked

    def fit(
        self, request: Request, contents: Contents, prepared: Prepared
    ) -> tuple[Preprocessing, Card]:
        learnt, card = super().fit(request, contents, prepared)
        if not hasattr(processor := custom_processor.checked(row := contents.row), "fit"):
            return learnt, card
        width = sum(column.size for column in row.inputs.values())
        rows = Sample(prepared.blocks["train"], max(1000, min(SAMPLE_ROWS, SAMPLE_VALUES // width)))
        sample = rows.whole(list(map(input_column, row.inputs)))
        arrays = {
            name: columns.to_numpy(sample, name, it).copy() for name, it in row.inputs.items()
        }
        with user_code.blamed(KEY, f"{self.name}.fit"):
            fitted = {str(name): np.asarray(it) for name, it in processor.fit(arrays).items()}
        are_numbers = all(
            it.dtype.kind in "biuf" and np.isfinite(it).all() for it in fitted.values()
        )
        if not are_numbers or sum(it.size for it in fitted.values()) > MAX_FITTED_VALUES:
            raise InputError(
                f"{KEY}: {self.name}.fit should return a dict of arrays, with no NaN or infinity "
                f"and at most {MAX_FITTED_VALUES:,} numbers."
            )
        return learnt.model_copy(
            update={"fitted": {n: it.tolist() for n, it in fitted.items()}}
        ), card

    def inherited(self, earlier: Preprocessing) -> Preprocessing | None:
        return earlier

    def main_field(self, data: DataSettings, row: Schema) -> str:
        return "value"

    def _records(self, request: Request) -> Iterator[Any]:
        def readable(records: Records) -> Iterator[Any]:
            for batch in records.batches:
                yield from (it for at, it in enumerate(batch.records()) if at not in batch.errors)

        assert self.divided
        for part in self.divided.get("train") or itertools.chain(*self.divided.values()):
            for input_split in part:
                yield from input_split.read(request, readable)


class _Fields(UserDict[str, Any]):
    """A row, in which `Sepal Length` and `sepal_length` are one field."""

    def __getitem__(self, name: str) -> Any:
        return self.data[plain_name(name)]

    def __contains__(self, name: object) -> bool:
        return plain_name(str(name)) in self.data


def _encode(processor: Any, row: Schema, predicting: bool, batch: Batch, _: Any) -> Any:
    stacked = {n: np.zeros((len(batch), *it.shape), it.dtype) for n, it in row.inputs.items()}
    errors = dict(batch.errors)
    for at, record in enumerate(batch.records()):
        try:
            if at not in errors:
                _place(
                    _encoded(processor, record, (row.label, *row.labels)),
                    row,
                    predicting,
                    stacked,
                    at,
                )
        except BadRow as error:
            errors[at] = str(error)
    hashes = sum(hashing.named(hashing.of_rows(rows), name) for name, rows in stacked.items())
    contents = hashing.splitmix(np.asarray(hashes))
    return {
        name: Encoded(columns.from_numpy(rows, row.inputs[name]), errors, contents=contents)
        for name, rows in stacked.items()
    }


def _place(arrays: Arrays, row: Schema, predicting: bool, stacked: Arrays, at: int) -> None:
    if odd := (arrays.keys() ^ stacked.keys()) - (
        {LABEL} & stacked.keys() if predicting else set()
    ):
        raise BadRow(f"encode gives `{min(odd)}` for some rows, and not for others")
    for name, array in arrays.items():
        column = row.inputs[name]
        if array.shape != column.shape:
            raise BadRow(f"its {name} has the shape {array.shape}, and not {column.shape}")
        with np.errstate(all="ignore"):
            stacked[name][at] = array
        stored = stacked[name][at]
        if not (np.isfinite(stored) if column.kind == "float32" else stored == array).all():
            raise BadRow(f"its {name} has a value that is NaN, or that {column.kind} cannot hold")


def _encoded(processor: Any, record: Any, labels: tuple[str, ...]) -> Arrays:
    """The label is hidden, as it is absent from rows to predict."""
    if not isinstance(record, Mapping):
        raise BadRow(getattr(record, "error", None) or "it has no fields")
    fields = {plain_name(name): value for name, value in record.items() if value is not None}
    for label in labels:
        fields.pop(plain_name(label), None)
    try:
        given = processor.encode(_Fields(fields))
        arrays = {name: np.asarray(value) for name, value in given.items()}
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # no fault of the row
            raise
        raise BadRow(user_code.explained("encode", error)) from None
    for name, array in arrays.items():
        if not isinstance(name, str) or array.dtype.kind not in "biuf" or not array.size:
            raise BadRow(f"encode gives {name!r:.40}, which is no array of numbers")
    if not arrays:
        raise BadRow("encode gives no array")
    return arrays


def _kind(array: np.ndarray) -> Kind:
    return "float32" if array.dtype.kind == "f" else "uint8" if array.dtype == "u1" else "int32"

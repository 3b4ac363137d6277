"""Turns a batch of a file's columns into prepared rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.components.prepare import hashing, images, splits
from tpuflow.components.prepare.formats.contract import BadFile, Batch
from tpuflow.components.prepare.sources.contract import Rows
from tpuflow.components.prepare.table.cells import Cells, cells_of
from tpuflow.components.prepare.table.forms import Encoder
from tpuflow.components.prepare.table.kept import kept_columns
from tpuflow.core import columns as arrow
from tpuflow.core.schema import ERROR, ID, LABEL, Column, Schema, input_column

COPIES_TOGETHER = 4
_TRUTHS = pa.array(["false", "true", "no", "yes"])
PLAIN_KINDS = ("numbers", "categories", "image")  # any other has an encoder

Reject = Callable[[np.ndarray, Cells, str], None]


@dataclass(frozen=True)
class Reading:
    """Which columns make a row."""

    row: Schema
    sources: Mapping[str, tuple[str, ...]]  # of each input
    label: str  # where there is none, every row has the label 1
    id: str
    kept: pa.Schema
    learns_numbers: bool
    predicting: bool


def prepared_rows(
    batch: Batch, path: str, reading: Reading, encoders: Mapping[str, Encoder]
) -> Rows:
    cells, count, errors = cells_of(batch), len(batch), dict(batch.errors)
    found = {name: column.values for name, column in cells.items()}
    nothing = Cells(pa.nulls(count))

    def reject(wrong: np.ndarray, column: Cells, why: str) -> None:
        for place in np.flatnonzero(wrong).tolist():
            errors.setdefault(place, why.replace("{}", f"{column.text[place].as_py()!r:.40}"))

    needed = [name for names in reading.sources.values() for name in names]
    if batch.has_header and (missing := [name for name in needed if name not in cells]):
        reject(np.ones(count), nothing, f"its file has no column {missing[0]!r}")
    if not batch.has_header:
        given = [cells[name].values.is_valid().to_numpy(False) for name in needed if name in cells]
        reject(~np.any([np.zeros(count, bool), *given], 0), nothing, "it has none of the inputs")
    table, identities = {}, None
    for name, column in reading.row.inputs.items():
        sources = {source: cells.get(source, nothing) for source in reading.sources[name]}
        if column.kind in PLAIN_KINDS:
            table[input_column(name)] = _input(column, sources, reject, errors)
            continue
        table[input_column(name)], faults, own_identities = encoders[name](list(sources.values()))
        identities = identities if own_identities is None else own_identities
        errors.update({**faults, **errors})
    labels = cells.get(reading.label, nothing) if reading.label else Cells(pa.repeat(1, count))
    table[LABEL] = _labels(labels, reading, reject)
    table[ID] = row_ids(path, batch.first, count)
    if reading.id in cells or (reading.id and not reading.predicting):
        own = cells.get(reading.id, nothing).text
        reject(own.is_null().to_numpy(False), nothing, f"it has no {reading.id} (data.id)")
        table[ID] = pc.coalesce(own, table[ID])
    table |= kept_columns(reading.kept, found, count, errors)
    table[ERROR] = (
        pa.array(map(errors.get, range(count)), pa.string())
        if errors
        else pa.nulls(count, pa.string())
    )
    if reading.predicting:
        return Rows(pa.table(table), np.zeros(count, np.uint64))
    if identities is not None:
        return Rows(pa.table(table), identities)
    if reading.id:
        names = table[ID].cast(pa.binary()).to_pylist()
        return Rows(pa.table(table), np.fromiter(map(splits.hash_of, names), np.uint64, count))
    return Rows(pa.table(table), _identities(cells, reading.label, count))


def row_ids(path: str, first: int, count: int) -> pa.Array:
    numbers = pa.array(np.arange(first, first + count)).cast(pa.string())
    return pc.binary_join_element_wise(path, numbers, ":")


def _input(
    column: Column, sources: Mapping[str, Cells], reject: Reject, errors: dict[int, str]
) -> pa.Array:
    if column.kind == "categories":
        arrays = [cells.categories for cells in sources.values()]
        return pa.StructArray.from_arrays(arrays, list(sources))
    name, cells = next(iter(sources.items()))
    if column.kind == "image":
        contents = cells.values.to_pylist()
        return arrow.to_arrow(
            [_image(c, column, at, errors) for at, c in enumerate(contents)], column
        )
    if not column.names:
        matrix, wrong = cells.vectors(column.size)
        reject(wrong, cells, f"its {name} is no list of {column.size} numbers")
    else:
        fix = "(if it holds categories, list it in data.categories)"
        matrix = np.stack([_numbers(c, n, reject, fix) for n, c in sources.items()], 1)
    with np.errstate(over="ignore"):
        return arrow.from_numpy(matrix.astype(np.float32), column)


def _image(
    content: object, column: Column, place: int, errors: dict[int, str]
) -> np.ndarray | None:
    try:
        if not isinstance(content, bytes):
            raise images.BadImage("it has no image")
        return images.decode(content, column)
    except images.BadImage as error:
        errors.setdefault(place, str(error))
        return None


def _numbers(cells: Cells, name: str, reject: Reject, fix: str) -> np.ndarray:
    reject(cells.words, cells, f"its {name} is {{}}, which is no number {fix}".strip())
    if cells.ambiguous:
        raise BadFile(
            f"nothing in it tells whether {cells.ambiguous} in {name} has decimals or thousands "
            "(save it with commas between the columns, and without marks for thousands)"
        )
    return cells.numbers


def _labels(cells: Cells, reading: Reading, reject: Reject) -> pa.Array:
    if not reading.learns_numbers:
        return cells.classes
    places = pc.index_in(cells.categories, _TRUTHS) if cells.words.any() else pa.nulls(0)
    if (
        len(places) and places.null_count == cells.categories.null_count
    ):  # as clicks are often saved
        cells = Cells(pc.bit_wise_and(places, 1))
    numbers = cells.numbers if reading.predicting else _numbers(cells, reading.label, reject, "")
    return pa.array(numbers, mask=~np.isfinite(numbers)).cast(pa.string())


def _identities(cells: Mapping[str, Cells], label: str, count: int) -> np.ndarray:
    """Hash all but the label, whatever a model reads of it, so that all models share the splits.

    A few copies of a row stay together. Many are no accident, and must reach every split.
    """
    hashes = np.zeros(count, np.uint64)
    for name, column in cells.items():
        if name != label and not name.startswith(("unnamed:", "_index_level")):
            hashes += hashing.named(column.hashes(), name)
    order = np.argsort(hashes, kind="stable")
    earlier = np.arange(count) - np.searchsorted(hashes[order], hashes[order])
    hashes[order] += (earlier // COPIES_TOGETHER).astype(np.uint64)
    return hashing.splitmix(hashes)

"""Arrays in Arrow columns. A row's array is one binary value, which Parquet reads at disk speed."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core.schema import (
    BETWEEN,
    ERROR,
    ID,
    LABEL,
    REQUEST,
    TOKEN_LISTS,
    Column,
    Schema,
    input_column,
)

_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?$"


def arrow_schema(schema: Schema) -> pa.Schema:
    inputs = [(input_column(name), _arrow_type(column)) for name, column in schema.inputs.items()]
    own = [(REQUEST, pa.string()) for it in schema.inputs.values() if it.kind in TOKEN_LISTS]
    return pa.schema([(ID, pa.string()), (LABEL, pa.string()), (ERROR, pa.string()), *inputs, *own])


def to_arrow(arrays: Sequence[np.ndarray | None], column: Column) -> pa.Array:
    """A missing array becomes zeros or null: its row carries an error and is never used."""
    if column.kind in ("categories", "name", *TOKEN_LISTS):
        return pa.array(arrays, _arrow_type(column))
    stacked = np.zeros((len(arrays), *column.shape), column.dtype)
    for index, array in enumerate(arrays):
        if array is not None:
            stacked[index] = array
    return from_numpy(stacked, column)


def from_numpy(rows: np.ndarray, column: Column) -> pa.Array:
    buffers = [None, pa.py_buffer(rows.tobytes())]
    return pa.Array.from_buffers(pa.binary(column.row_bytes), len(rows), buffers)


def categories(rows: pa.Table, name: str) -> list[pa.Array]:
    return rows[input_column(name)].combine_chunks().flatten()


def numeric_labels(rows: pa.Table) -> np.ndarray:
    """NaN where there is none, or it is no number."""
    return _numbers(rows[LABEL])


def target_matrix(rows: pa.Table, targets: int) -> np.ndarray:
    """The same for labels of any number of numbers, with a column for each."""
    if targets == 1:
        return numeric_labels(rows)[:, None]
    lists = pc.split_pattern(rows[LABEL].combine_chunks(), BETWEEN)
    fits = pc.equal(pc.list_value_length(lists), targets).fill_null(False).to_numpy(False)
    matrix = np.full((len(rows), targets), np.nan)
    matrix[fits] = _numbers(lists.filter(fits).flatten()).reshape(-1, targets)
    return matrix


def tag_lists(labels: pa.ChunkedArray) -> pa.ListArray:
    """Null for a row with no label, and empty for one with no tag."""
    text = labels.combine_chunks()
    none = pa.scalar([], pa.list_(pa.string()))
    return pc.if_else(pc.equal(text, ""), none, pc.split_pattern(text, BETWEEN))


def _numbers(text: pa.Array | pa.ChunkedArray) -> np.ndarray:
    numbers = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None)
    return numbers.cast(pa.float64()).to_numpy(zero_copy_only=False)


def to_numpy(rows: pa.Table, name: str, column: Column) -> np.ndarray:
    values = rows[input_column(name)].combine_chunks()
    if not len(values):
        return np.zeros((0, *column.shape), column.dtype)
    data = values.buffers()[1].slice(
        values.offset * column.row_bytes, len(values) * column.row_bytes
    )
    return np.frombuffer(data, column.dtype).reshape(len(values), *column.shape)


def _arrow_type(column: Column) -> pa.DataType:
    if column.kind == "categories":
        return pa.struct([(name, pa.string()) for name in column.names])
    if column.kind == "name":
        return pa.string()
    return pa.list_(pa.int32()) if column.kind in TOKEN_LISTS else pa.binary(column.row_bytes)

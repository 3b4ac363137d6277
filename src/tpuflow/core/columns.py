"""Arrays in Arrow columns. A row's array is one binary value, which Parquet reads at disk speed."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core.schema import ERROR, ID, LABEL, TOKEN_LISTS, Column, Schema, input_column

_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?$"


def arrow_schema(schema: Schema) -> pa.Schema:
    inputs = [(input_column(name), _arrow_type(column)) for name, column in schema.inputs.items()]
    return pa.schema([(ID, pa.string()), (LABEL, pa.string()), (ERROR, pa.string()), *inputs])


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
    labels = pc.if_else(pc.match_substring_regex(rows[LABEL], _NUMBER), rows[LABEL], None)
    return labels.cast(pa.float64()).to_numpy()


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

"""Arrays in Arrow columns. A row's array is one binary value, which Parquet reads at disk speed."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tpuflow.core.schema import ERROR, ID, LABEL, Column, Schema, input_column


def arrow_schema(schema: Schema) -> pa.Schema:
    inputs = [(input_column(name), pa.binary(c.row_bytes)) for name, c in schema.inputs.items()]
    return pa.schema([(ID, pa.string()), (LABEL, pa.string()), (ERROR, pa.string()), *inputs])


def to_arrow(arrays: Sequence[np.ndarray | None], column: Column) -> pa.Array:
    """A missing array becomes zeros: its row carries an error and is never used."""
    stacked = np.zeros((len(arrays), *column.shape), column.dtype)
    for index, array in enumerate(arrays):
        if array is not None:
            stacked[index] = array
    buffers = [None, pa.py_buffer(stacked.tobytes())]
    return pa.Array.from_buffers(pa.binary(column.row_bytes), len(arrays), buffers)


def to_numpy(rows: pa.Table, name: str, column: Column) -> np.ndarray:
    values = rows[input_column(name)].combine_chunks()
    if not len(values):
        return np.zeros((0, *column.shape), column.dtype)
    data = values.buffers()[1].slice(
        values.offset * column.row_bytes, len(values) * column.row_bytes
    )
    return np.frombuffer(data, column.dtype).reshape(len(values), *column.shape)

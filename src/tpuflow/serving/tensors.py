"""The Open Inference protocol's tensors, to a value for each row and back."""

import json
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from tpuflow.core.errors import InputError
from tpuflow.inference.writing import json_rows
from tpuflow.serving.protocol import an_object

BYTES = "BYTES"
DTYPES = {"BOOL": "?"} | {f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)}
DTYPES |= {f"{u}INT{8 * n}": f"<{k}{n}" for u, k in (("", "i"), ("U", "u")) for n in (1, 2, 4, 8)}
MAX_RANK = 8
_FIELDS = ("name", "shape", "datatype", "data", "parameters")
_ARROW = {pa.float32(): "FP32", pa.float64(): "FP64", pa.bool_(): "BOOL"}
_ARROW |= {pa.int32(): "INT32", pa.int64(): "INT64"}


def read(
    tensor: Any, raw: memoryview, check_rows: Callable[[int], None]
) -> tuple[str, list[Any], memoryview]:
    """Return its name, each row's value, and the binary data that is left."""
    given = an_object(tensor, "An input", _FIELDS)
    name, shape, datatype = given.get("name"), given.get("shape"), given.get("datatype")
    if not isinstance(name, str):
        raise InputError("An input has no `name`. Give it that of its column.")
    what = f"The input {name!r:.80}"
    if datatype not in (*DTYPES, BYTES):
        raise InputError(f"{what} needs a `datatype`, of {', '.join([*DTYPES, BYTES])}.")
    is_shape = isinstance(shape, list) and 0 < len(shape) <= MAX_RANK
    if not is_shape or not shape or not all(type(side) is int and side > 0 for side in shape):
        raise InputError(f"{what} needs a `shape` of positive numbers, with the rows first.")
    check_rows(shape[0])
    hints = ("binary_data_size", "content_type")
    size = an_object(given.get("parameters") or {}, f"{what}'s parameters", hints).get(hints[0])
    if size is None:
        values = _of_json(given.get("data"), datatype, what)
        # Many languages write 1.0 as 1, and a whole number among pixels would count out of 255.
        if "FP" in datatype and len(shape) > 2:
            values = np.array([it if it is None else _float(it, what) for it in values], object)
    elif "data" in given or type(size) is not int or not 0 <= size <= len(raw):
        raise InputError(f"{what} must have no `data`, and a binary_data_size within the body.")
    else:
        values, raw = _of_binary(raw[:size], datatype, what), raw[size:]
    if values.size != math.prod(shape):
        raise InputError(f"{what} has {values.size:,} values, and the shape {shape!s:.200}.")
    rows = values.reshape(shape[:1] if shape[1:] == [1] else shape)
    # Pixels stay an array, of which a list would be thirty times as large.
    return name, list(rows) if rows.ndim > 3 and size is not None else rows.tolist(), raw


def _of_json(data: Any, datatype: str, what: str) -> np.ndarray:
    if not isinstance(data, list):
        raise InputError(f"{what} needs `data`, as a list.")
    while data and all(isinstance(it, list) for it in data):
        data = [inner for it in data for inner in it]
    kind = str if datatype == BYTES else bool if datatype == "BOOL" else int
    if set(map(type, data)) - {kind, float if "FP" in datatype else kind, type(None)}:
        raise InputError(f"{what} has a value that is no {datatype}. Write null for a missing one.")
    return np.array(data, object)


def _float(value: float, what: str) -> float:
    try:
        return float(value)
    except OverflowError:
        raise InputError(f"{what} has a number that is too large for a float.") from None


def _of_binary(raw: memoryview, datatype: str, what: str) -> np.ndarray:
    if datatype != BYTES:
        if len(raw) % np.dtype(DTYPES[datatype]).itemsize:
            raise InputError(
                f"{what} has {len(raw):,} bytes, which are no whole {datatype} values."
            )
        return np.frombuffer(raw, DTYPES[datatype])
    values: list[str | bytes] = []
    while raw:
        if len(raw) < 4 or (stop := 4 + struct.unpack_from("<I", raw)[0]) > len(raw):
            raise InputError(f"{what} is cut short. Each value has its length in four bytes first.")
        value, raw = bytes(raw[4:stop]), raw[stop:]
        try:
            values.append(value.decode())
        except UnicodeDecodeError:  # an image's file
            values.append(value)
    return np.array(values, object)


def written(
    name: str, column: pa.ChunkedArray, declared: pa.DataType
) -> tuple[dict[str, Any], list[Any]]:
    """Return a column's description and its flat values. What is no matrix becomes JSON text, as
    does a column that is passed through, which is `declared` as text whatever was sent."""
    values = [row[name] for row in json_rows(pa.table({name: column}))]
    kind = declared if declared == pa.string() else column.type
    tensor: dict[str, Any] = {"name": name, "datatype": _ARROW.get(kind), "shape": [len(values)]}
    if pa.types.is_struct(kind) and all(pa.types.is_floating(it.type) for it in kind):
        names = [it.name for it in kind]
        tensor |= {"datatype": _ARROW[kind[0].type], "shape": [len(values), len(names)]}
        tensor["parameters"] = {"columns": json.dumps(names)}
        return tensor, [(row or {}).get(it) for row in values for it in names]
    if name == "prediction" and kind == pa.list_(pa.float32()):  # an embedding
        width = max(len(row or ()) for row in values)
        tensor |= {"datatype": "FP32", "shape": [len(values), width or -1]}
        return tensor, [it for row in values for it in row or [None] * width]
    if pa.types.is_floating(kind):
        return tensor, values
    if tensor["datatype"]:  # which has no NaN to stand for the answer of a row with an error
        return tensor, column.fill_null(pa.scalar(0).cast(kind)).to_pylist()
    is_text = column.type in (pa.string(), pa.null())
    texts = ["" if it is None else it if is_text else json.dumps(it, default=str) for it in values]
    return tensor | {"datatype": BYTES}, texts


def as_bytes(values: list[Any], datatype: str) -> bytes:
    if datatype != BYTES:
        return np.array(values, DTYPES[datatype]).tobytes()
    return b"".join(struct.pack("<I", len(it)) + it for it in map(str.encode, values))

"""Safetensors files, a range of bytes at a time.

The format's own library maps whole local files and writes from memory, and models lie in buckets
and outgrow a host.
"""

import io
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple, cast

import ml_dtypes
import numpy as np

from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.json_file import MAX_BYTES, read_object

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
DTYPES = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype(ml_dtypes.bfloat16)}
FILE_BYTES = 4 * 10**9
_KEY = "model.init_from"


class Tensor(NamedTuple):
    uri: str
    start: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, first: int, stop: int) -> np.ndarray:
        """Read some rows."""
        row_bytes = math.prod(self.shape[1:]) * DTYPES[self.dtype].itemsize
        with storage.open_file(self.uri) as file:
            file.seek(self.start + first * row_bytes)
            content = file.read((stop - first) * row_bytes)
        if len(content) != (stop - first) * row_bytes:
            raise InputError(f"{_KEY}: {self.uri} is cut short. Fetch it again.")
        return np.frombuffer(content, DTYPES[self.dtype]).reshape(stop - first, *self.shape[1:])


def file_names(folder: str) -> list[str]:
    """The files that a model's folder should hold. The one file wins, as in `transformers`."""
    index = read_object(_KEY, storage.join(folder, INDEX_FILE)).get("weight_map")
    if not isinstance(index, dict) or storage.is_file(storage.join(folder, SINGLE_FILE)):
        return [SINGLE_FILE]
    names = sorted(set(map(str, index.values())))
    if strange := [name for name in names if "/" in name or not name.endswith(".safetensors")]:
        raise InputError(f"{_KEY}: {INDEX_FILE} names {strange[0]!r:.80}, which is not beside it.")
    return names


def list_tensors(folder: str, file: str = "") -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name in [file] if file else file_names(folder):
        if not storage.is_file(uri := storage.join(folder, name)):
            raise InputError(
                f"{_KEY}: there is no {uri}. Only safetensors are read, because other formats can "
                "run code: save the model again with transformers' save_pretrained."
            )
        try:
            tensors |= _header(uri)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise InputError(f"{_KEY}: {uri} is cut short or damaged. Fetch it again.") from None
    return tensors


def _header(uri: str) -> dict[str, Tensor]:
    with storage.open_file(uri) as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length if length < MAX_BYTES else 0))
        size = file.seek(0, io.SEEK_END)
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, stop = (8 + length + offset for offset in entry["data_offsets"])
        tensor = Tensor(uri, start, entry["dtype"], tuple(entry["shape"]))
        known = DTYPES.get(tensor.dtype)
        if any(type(n) is not int or n < 0 for n in (*entry["data_offsets"], *tensor.shape)):
            raise ValueError(name)
        if stop > size or (known is not None and stop - start != _bytes(tensor.shape, known)):
            raise ValueError(name)
        tensors[name] = tensor
    return tensors


def write_tensors(
    folder: str,
    shapes: Mapping[str, tuple[int, ...]],
    dtype: str,
    pieces: Iterator[np.ndarray],
    one_file: str = "",
) -> None:
    """`pieces` holds the tensors' values in the order of `shapes`, cut anywhere."""
    code = next(code for code, known in DTYPES.items() if known.name == dtype)
    headers: list[dict[str, Any]] = [{}]
    sizes = [0]
    for name, shape in shapes.items():
        size = _bytes(shape, DTYPES[code])
        if sizes[-1] and sizes[-1] + size > FILE_BYTES and not one_file:
            headers.append({})
            sizes.append(0)
        offsets = [sizes[-1], sizes[-1] + size]
        headers[-1][name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
        sizes[-1] += size
    values = _Stream(piece.astype(DTYPES[code], "C", copy=False) for piece in pieces)
    homes: dict[str, str] = {}
    for number, (header, size) in enumerate(zip(headers, sizes, strict=True), 1):
        file = f"model-{number:05}-of-{len(sizes):05}.safetensors" if sizes[1:] else SINGLE_FILE
        file = one_file or file
        text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
        text += b" " * (-len(text) % 8)
        values.begin(len(text).to_bytes(8, "little") + text, size)
        storage.write(storage.join(folder, file), cast(BinaryIO, values))
        homes |= dict.fromkeys(header, file)
    if sizes[1:]:
        index = {"metadata": {"total_size": sum(sizes)}, "weight_map": homes}
        storage.write(storage.join(folder, INDEX_FILE), json.dumps(index, indent=1).encode())


class _Stream:
    """Reads as one file after another: a header, and then so many bytes of the arrays."""

    def __init__(self, arrays: Iterator[np.ndarray]) -> None:
        self._arrays, self._held = arrays, np.zeros(0, np.uint8)

    def begin(self, header: bytes, size: int) -> None:
        self._header, self._left = io.BytesIO(header), size

    def read(self, size: int) -> bytes:
        content = bytearray(self._header.read(size))
        while wanted := min(size - len(content), self._left):
            if not len(self._held):
                self._held = next(self._arrays).reshape(-1).view(np.uint8)
            taken, self._held = self._held[:wanted], self._held[wanted:]
            content += taken.data
            self._left -= len(taken)
        return bytes(content)


def _bytes(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return math.prod(shape) * dtype.itemsize

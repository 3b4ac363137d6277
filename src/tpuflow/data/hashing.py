"""64-bit hashes of whole columns, the same on every machine."""

import hashlib

import numpy as np
import pyarrow as pa

from tpuflow.core.mixing import splitmix

_WIDE_BYTES = 256


def of_values(values: pa.Array) -> np.ndarray:
    """Hash text or bytes. A missing value gives 0."""
    coded = values.dictionary_encode()
    distinct = coded.dictionary.cast(pa.large_binary()).to_pylist()
    hashes = np.frombuffer(b"".join(map(_digest, distinct)) + bytes(8), "<u8")
    return hashes[coded.indices.fill_null(-1).to_numpy()]


def of_rows(rows: np.ndarray) -> np.ndarray:
    content = np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
    if content.shape[1] > _WIDE_BYTES or content.shape[1] % 4:
        return np.frombuffer(b"".join(_digest(row.data) for row in content), "<u8")
    words = content.view("<u4").astype(np.uint64)
    return splitmix(words + splitmix(np.arange(words.shape[1], dtype=np.uint64))).sum(1)


def named(hashes: np.ndarray, name: str) -> np.ndarray:
    """Tie hashes to a column's name, so that a sum of them is the same in any column order."""
    return np.where(hashes, splitmix(hashes ^ np.frombuffer(_digest(name.encode()), "<u8")), 0)


def random_keys(ids: pa.Array, seed: int) -> np.ndarray:
    """JAX's key data for each row, so that what it draws is the same in any batch, on any host."""
    keys = splitmix(of_values(ids) ^ splitmix(np.array([seed], np.uint64)))
    return keys.view(np.uint32).reshape(-1, 2)


def _digest(content: bytes | memoryview) -> bytes:
    return hashlib.blake2b(content, digest_size=8).digest()

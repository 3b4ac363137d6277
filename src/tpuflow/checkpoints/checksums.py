"""A checksum of an array's values, which Orbax lacks.

It is a sum over the elements, each mixed with its position. So every device adds up its own shard,
a reader with no devices adds up chunk after chunk, and all come to the same on any mesh.
"""

from typing import Any

import numpy as np

_ELEMENTS_AT_ONCE = 2**20


def mix(bits: Any, positions: Any) -> Any:
    """Each stage is one-to-one, so any change to a single element changes the sum."""
    mixed = (bits ^ positions * np.uint32(0x9E3779B1)) * np.uint32(0x85EBCA6B)
    return mixed ^ mixed >> 15


def of_chunk(values: np.ndarray, first: int) -> int:
    """Return the share of some consecutive elements, of which `first` is the first's position."""
    flat, total = values.reshape(-1).view(f"uint{8 * values.itemsize}"), 0
    for start in range(0, len(flat), _ELEMENTS_AT_ONCE):
        bits = flat[start : start + _ELEMENTS_AT_ONCE].astype(np.uint32)
        positions = np.arange(len(bits), dtype=np.uint32) + np.uint32((first + start) % 2**32)
        total += int(mix(bits, positions).sum(dtype=np.uint32))
    return total % 2**32

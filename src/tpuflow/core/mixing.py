"""Random-looking numbers from plain arithmetic, which no version of NumPy will change."""

from typing import Any

import numpy as np


def splitmix(x: np.ndarray) -> np.ndarray:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def scramble(x: Any, stream: int) -> Any:
    """From uint32 to uint32, in NumPy or JAX. Each stream is independent of the others."""
    x = x + np.uint32((stream + 1) * 0x9E3779B9 % 2**32)
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def permutation(count: int, *key: int) -> np.ndarray:
    state = np.zeros(1, np.uint64)
    for part in key:
        state = splitmix(state + np.uint64(part))
    return np.argsort(splitmix(state + np.arange(count, dtype=np.uint64)), kind="stable")

"""Cuts prompts into batches of few shapes, with little padding and no idle rows but the last's."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

# The lengths that prompts are padded to. Each costs a compile, so they grow by halves and thirds.
LENGTHS = np.array(sorted([16, *2 ** np.arange(5, 21), *3 * 2 ** np.arange(4, 19)]))


class PromptBatch(NamedTuple):
    first: int  # among the prompts, longest first
    size: int
    length: int


def padded_length(tokens: int) -> int:
    return int(LENGTHS[np.searchsorted(LENGTHS, tokens)])


def needing(lengths: np.ndarray) -> np.ndarray:
    """Count the prompts that need each of `LENGTHS` or more."""
    counts = np.bincount(np.searchsorted(LENGTHS, lengths), minlength=len(LENGTHS))
    return np.cumsum(counts[::-1])[::-1]


def batches(needs: np.ndarray, size_for: Callable[[int, int], int]) -> Iterator[PromptBatch]:
    """`size_for` takes a length and the number of prompts left. Shorter ones fill up a batch."""
    first, total = 0, int(needs[0])
    while first < total:
        length = int(LENGTHS[np.flatnonzero(needs > first)[-1]])
        yield PromptBatch(first, size := size_for(length, total - first), length)
        first += size

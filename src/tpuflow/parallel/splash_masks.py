"""Masks for splash attention that say at once whether a block is empty, full or neither.

JAX finds that out by computing every element of every block while it traces, which takes minutes
for long rows. It keeps nothing else of them, since the kernel computes the elements itself.
"""

import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

Block = tuple[slice, slice]  # of queries and of keys


class Causal(splash.CausalMask):
    def __getitem__(self, block: Block) -> np.ndarray:
        return _any_and_all(block, self.shape[0])


class Local(splash.LocalMask):
    def __getitem__(self, block: Block) -> np.ndarray:
        return _any_and_all(block, (self.window_size[0] or 0) + 1)


class Full(splash.FullMask):
    def __getitem__(self, block: Block) -> np.ndarray:
        return np.ones((1, 1), bool)


def mask_for(length: int, window: int | None, causal: bool) -> splash.Mask:
    square = length, length
    if not causal:
        return Full(square)
    return Local(square, (window - 1, 0), 0) if window else Causal(square)


def _any_and_all(block: Block, window: int) -> np.ndarray:
    """Two elements that stand for a block, in which a query sees keys up to `window` - 1 behind."""
    queries, keys = block
    least, most = queries.start - (keys.stop - 1), queries.stop - 1 - keys.start
    return np.array([[most >= 0 and least < window, least >= 0 and most < window]])

"""Which rows make up a batch: a pure function of the blocks, the seed and the step.

Each epoch shuffles the blocks, and the rows within each block, and cuts that sequence into lanes.
A batch takes the next rows of every lane, lane by lane. So a batch mixes many blocks, each row
comes once an epoch, and a host, which holds neighbouring slots of the batch, reads only its lanes.
"""

import functools
import itertools

import numpy as np

from tpuflow.core.mixing import permutation

MIN_LANES = 64
MAX_LANES = 256


class BatchOrder:
    def __init__(self, block_sizes: np.ndarray, batch_size: int, seed: int) -> None:
        self._sizes, self._batch_size, self._seed = block_sizes, batch_size, seed
        self._rows = int(block_sizes.sum())
        choices = itertools.chain(range(MIN_LANES, MAX_LANES + 1), range(MIN_LANES, 0, -1))
        self.lanes = next(count for count in choices if batch_size % count == 0)
        lengths = (self._rows - np.arange(self.lanes) + self.lanes - 1) // self.lanes
        self._lane_starts = np.cumsum(lengths) - lengths
        self._blocks_of = functools.lru_cache(2)(self._shuffle_blocks)
        self._rows_of = functools.lru_cache(2 * self.lanes + 2)(self._shuffle_rows)

    def locate(self, step: int, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the block, and the row in it, for some slots of a batch. Steps count from 0."""
        lane, depth = np.divmod(slots.astype(np.int64), self._batch_size // self.lanes)
        epochs, seen = np.divmod(step * self._batch_size + depth * self.lanes + lane, self._rows)
        places = self._lane_starts[seen % self.lanes] + seen // self.lanes
        blocks, rows = np.empty_like(places), np.empty_like(places)
        for epoch in np.unique(epochs).tolist():
            shuffled, starts = self._blocks_of(epoch)
            chosen = np.flatnonzero(epochs == epoch)
            ranks = np.searchsorted(starts, places[chosen], side="right") - 1
            for rank in np.unique(ranks):
                inside, block = chosen[ranks == rank], int(shuffled[rank])
                blocks[inside] = block
                rows[inside] = self._rows_of(epoch, block)[places[inside] - starts[rank]]
        return blocks, rows

    def _shuffle_blocks(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        shuffled = permutation(len(self._sizes), self._seed, epoch)
        return shuffled, np.cumsum(self._sizes[shuffled]) - self._sizes[shuffled]

    def _shuffle_rows(self, epoch: int, block: int) -> np.ndarray:
        return permutation(int(self._sizes[block]), self._seed, epoch, block)

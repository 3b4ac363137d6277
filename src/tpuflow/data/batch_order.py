"""Which rows make up a batch: a pure function of the blocks, the seed and the step.

Each epoch shuffles the blocks, and the rows within each block, and cuts that sequence into lanes.
A batch takes the next rows of every lane, lane by lane. So a batch mixes many blocks, each row
comes once an epoch, and a host, which holds neighbouring slots of the batch, reads only its lanes.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tpuflow.core.mixing import permutation

MIN_LANES = 64
MAX_LANES = 256
SHARES = 2**20  # that the weights of a mixture are rounded to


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
        return self.at(*self.places(step, slots))

    def places(self, step: int, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each slot's lane, and how many rows that lane has given before."""
        lane, depth = np.divmod(slots.astype(np.int64), each := self._batch_size // self.lanes)
        return lane, step * each + depth

    def at(self, lane: np.ndarray, given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        epochs, seen = np.divmod(given * self.lanes + lane, self._rows)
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


class MixedOrder:
    """Each lane takes from the sources in turn, by their weights, and each source has its own
    order and epochs. Blocks are numbered across the sources."""

    def __init__(
        self,
        block_sizes: Sequence[np.ndarray],
        weights: Sequence[float],
        batch_size: int,
        seed: int,
    ) -> None:
        self._orders = [
            BatchOrder(sizes, batch_size, seed + (number << 32))
            for number, sizes in enumerate(block_sizes)
        ]
        self._shares = [max(1, round(SHARES * weight / sum(weights))) for weight in weights]
        self._firsts = np.cumsum([0, *map(len, block_sizes)])
        self.lanes = self._orders[0].lanes * len(weights)

    def locate(self, step: int, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lane, given = self._orders[0].places(step, slots)
        blocks, rows = np.empty_like(lane), np.empty_like(lane)
        # Each lane starts at another point of the cycle, so that every batch has the mix.
        counts = zip(*(self._counts(lane + it) for it in (0, given, given + 1)), strict=True)
        for order, first, (start, before, after) in zip(
            self._orders, self._firsts, counts, strict=False
        ):
            own = after > before
            found, rows[own] = order.at(lane[own], (before - start)[own])
            blocks[own] = first + found
        return blocks, rows

    def _counts(self, turns: np.ndarray) -> Iterator[np.ndarray]:
        """How many of so many turns each source has. Each takes its share of what is left."""
        for number, share in enumerate(self._shares):
            whole = sum(self._shares[number:])
            own = (turns * share + whole // 2) // whole
            turns = turns - own
            yield own

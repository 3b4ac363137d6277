"""Moves a host's rows of a global batch to its devices, and results back."""

import jax
import numpy as np
from jax.sharding import NamedSharding

from tpuflow.models.contracts import Arrays


class Placement:
    def __init__(self, sharding: NamedSharding, batch_size: int) -> None:
        self.sharding, self._size = sharding, batch_size
        indices = sharding.addressable_devices_indices_map((batch_size,)).values()
        spans = sorted({self._span(index) for index in indices if index})
        # The positions in the global batch that this host's devices hold.
        self.slots = np.concatenate([np.arange(*span) for span in spans])
        length = len(self.slots) // len(spans)
        self._local = {span: slice(i * length, (i + 1) * length) for i, span in enumerate(spans)}

    def put(self, arrays: Arrays) -> Arrays:
        return jax.tree.map(self._put, arrays)

    def take(self, arrays: Arrays) -> Arrays:
        return jax.tree.map(self._take, arrays)

    def _span(self, index: tuple[slice, ...]) -> tuple[int, int]:
        return index[0].indices(self._size)[:2]

    def _put(self, rows: np.ndarray) -> jax.Array:
        def share(index: tuple[slice, ...] | None) -> np.ndarray:
            return rows[self._local[self._span(index or (slice(None),))]]

        return jax.make_array_from_callback((self._size, *rows.shape[1:]), self.sharding, share)

    def _take(self, array: jax.Array) -> np.ndarray:
        held = {self._span(shard.index): shard.data for shard in array.addressable_shards}
        return np.concatenate([np.asarray(held[span]) for span in self._local])

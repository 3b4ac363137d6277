"""One pass over rows with no learning. Hosts read different rows, but must step together."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa

from tpuflow.core.schema import ID
from tpuflow.data import hashing
from tpuflow.data.blocks import Blocks
from tpuflow.data.prefetch import prefetch
from tpuflow.engine import compilations
from tpuflow.engine.network import Network, Weights
from tpuflow.engine.placement import Placement
from tpuflow.models.calling import Bound
from tpuflow.models.contracts import CATALOGUE, KEYS, MASK, Arrays, weights_of
from tpuflow.models.tasks.base import Task
from tpuflow.parallel import sharding

IN_FLIGHT = 2
MAX_DEVICE_TOKENS = 16_384  # a training batch may be far more than one pass can hold


class Results(NamedTuple):
    summed: Arrays  # over the rows of all hosts
    by_row: Arrays  # on a host, for its own rows


class Pass:
    def __init__(
        self,
        network: Network,
        task: Task,
        batch_size: int,
        compute: Callable[[Callable[[], Bound], Arrays], Results],
        *,
        more: Callable[[pa.Table], Arrays] = lambda _: {},
        seed: int = 0,
    ) -> None:
        """`compute` binds the model itself, so that it may do so within a transformation."""
        mesh = network.mesh
        rows = sharding.distinct_rows_sharding(mesh)
        each = -(-batch_size // mesh.size)
        if (length := network.spec.preprocessing.row.length) and not task.custom.couples_rows:
            each = min(each, max(1, MAX_DEVICE_TOKENS // length))
        self._network, self._rows, self._size = network, rows, each * mesh.size
        self._task, self._no_rows = task, task.no_rows()
        self._more, self._seed = more, seed

        def results(weights: Weights, batch: Arrays, catalogue: Arrays) -> Results:
            batch = network.with_vectors(weights, batch) | {CATALOGUE: catalogue}
            return compute(lambda: network.bind(weights), batch)

        self._compute = network.jit(results, out_shardings=Results(sharding.replicated(mesh), rows))  # type: ignore[arg-type]

    @property
    def size(self) -> int:
        return self._size

    def traced(self, weights: Weights) -> jax.stages.Traced:
        """The program, from shapes alone. The mesh's devices need not exist."""
        batch = self._network.batch_shapes(self._size, self._rows, self._task)
        batch[KEYS] = jax.ShapeDtypeStruct((self._size, 2), np.uint32, sharding=self._rows)
        catalogue = {
            name: jax.ShapeDtypeStruct(it.shape, it.dtype, sharding=self._split(it))
            for name, it in self._task.catalogue().items()
        }
        return self._compute.trace(weights, batch, catalogue)

    def over(
        self, weights: Weights, blocks: Blocks, start: int, stop: int, longest: int
    ) -> Iterator[tuple[pa.Table, Results]]:
        """Yield this host's rows with their results. `longest` is the most that any host has."""
        size = len(self._placement.slots)
        padded = itertools.chain(blocks.batches(start, stop, size), itertools.repeat(self._no_rows))
        return self._run(weights, itertools.islice(padded, -(-longest // size)))

    def over_all(self, weights: Weights, blocks: Blocks) -> Iterator[tuple[pa.Table, Results]]:
        """Each host takes a share of the rows."""
        if self._task.custom.couples_rows:  # then a batch has the same rows on any number of hosts
            slots, whole = self._placement.slots, blocks.batches(0, blocks.rows, self._size)
            return self._run(weights, (rows.take(slots[slots < len(rows)]) for rows in whole))
        share = -(-blocks.rows // jax.process_count())
        start = min(blocks.rows, share * jax.process_index())
        return self.over(weights, blocks, start, min(blocks.rows, start + share), share)

    def once(self, weights: Weights, rows: pa.Table, size: int) -> Results:
        """Run one batch that is padded to `size`, on a mesh of one host."""
        placement = Placement(self._rows, size)
        results = self._compute(weights, self._batch(rows, placement), self._catalogue)
        return self._fetched(rows, results, placement)

    def _run(
        self, weights: Weights, tables: Iterator[pa.Table]
    ) -> Iterator[tuple[pa.Table, Results]]:
        placement, pending = self._placement, collections.deque[tuple[pa.Table, Any]]()
        for rows, batch in prefetch((rows, self._batch(rows, placement)) for rows in tables):
            with compilations.storing():
                pending.append((rows, self._compute(weights, batch, self._catalogue)))
            if len(pending) == IN_FLIGHT:
                rows, results = pending.popleft()
                yield rows, self._fetched(rows, results, placement)
        yield from ((rows, self._fetched(rows, results, placement)) for rows, results in pending)

    def _fetched(self, rows: pa.Table, results: Results, placement: Placement) -> Results:
        own = jax.tree.map(lambda array: array[: len(rows)], placement.take(results.by_row))
        return Results(jax.device_get(results.summed), own)

    @functools.cached_property
    def _catalogue(self) -> Arrays:
        return {
            name: jax.make_array_from_callback(it.shape, self._split(it), it.__getitem__)
            for name, it in self._task.catalogue().items()
        }

    def _split(self, array: np.ndarray) -> jax.sharding.NamedSharding:
        return sharding.weight_sharding(self._network.mesh, array.shape, (sharding.ROWS, None))

    @functools.cached_property
    def _placement(self) -> Placement:
        return Placement(self._rows, self._size)

    def _batch(self, rows: pa.Table, placement: Placement) -> Arrays:
        arrays = self._task.encode(rows) | self._more(rows) | {MASK: weights_of(rows)}
        arrays[KEYS] = np.zeros((len(rows), 2), np.uint32)
        if self._task.custom.has("forward"):
            arrays[KEYS] = hashing.random_keys(rows[ID].combine_chunks(), self._seed)
        if missing := len(placement.slots) - len(rows):
            arrays = {
                name: np.concatenate([array, np.zeros((missing, *array.shape[1:]), array.dtype)])
                for name, array in arrays.items()
            }
        return placement.put(arrays)

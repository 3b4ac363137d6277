"""Gives a vector for each passage, in batches of a like length."""

import collections
from collections.abc import Callable, Iterator

import jax
import numpy as np
import pyarrow as pa

from tpuflow.config.settings import Settings
from tpuflow.core.schema import TEXT, input_column
from tpuflow.data.blocks import Blocks
from tpuflow.engine import compilations, hosts
from tpuflow.engine.network import Network, Weights
from tpuflow.engine.passes import MAX_DEVICE_TOKENS
from tpuflow.engine.placement import Placement
from tpuflow.inference import batching
from tpuflow.inference.answerer import Answers, InTurns
from tpuflow.models.calling import call
from tpuflow.models.contracts import Arrays, embeddings, with_nan_errors
from tpuflow.models.tasks.inputs import of_tokens
from tpuflow.parallel import sharding

MAX_DEVICE_SCORES = 2**24  # of each head, where attention holds them all
ONLINE_ROWS = 16


class Embedder(InTurns):
    def __init__(self, settings: Settings, network: Network) -> None:
        self._settings, self._network = settings, network
        self._rows = sharding.distinct_rows_sharding(network.mesh)

        def embed(weights: Weights, batch: Arrays) -> jax.Array:
            return call(network.bind(weights).embedding, of_tokens(**batch))

        self._compute = network.jit(embed, out_shardings=self._rows)

    def traced(self) -> jax.stages.Traced:
        """For a full batch of passages that are as long as the model's training rows."""
        length = batching.padded_length(self._network.task.signature.length)
        size = self._rows_each(length, self._settings.inference_batch_size)
        shape = size * self._network.mesh.size, length
        like = jax.ShapeDtypeStruct(shape, np.int32, sharding=self._rows)
        batch = {"tokens": like, "segments": like}
        return self._compute.trace(self._network.shapes_to_predict(), batch)

    def answer_span(
        self,
        weights: Weights,
        blocks: Blocks,
        span: range,
        longest: int,
        advance: Callable[[int], None],
    ) -> Answers:
        rows = next(blocks.batches(span.start, span.stop, max(1, len(span))), None)
        if rows:
            yield rows, self._embeddings(weights, rows, advance)
        else:
            collections.deque(self._batches(weights, [], advance), 0)  # as the other hosts do

    def warm_up(self, weights: Weights) -> int:
        """Other shapes are compiled when they are first met."""
        collections.deque(self._batches(weights, [[0]], lambda _: None), 0)
        return ONLINE_ROWS

    def answer_now(self, weights: Weights, rows: pa.Table) -> pa.Table:
        return self._embeddings(weights, rows, lambda _: None)

    def _embeddings(
        self, weights: Weights, rows: pa.Table, advance: Callable[[int], None]
    ) -> pa.Table:
        passages = [it or [] for it in rows[input_column(TEXT)].to_pylist()]
        found = self._batches(weights, passages, advance)
        order, vectors = map(np.concatenate, zip(*found, strict=True))
        outputs = {"vector": vectors[np.argsort(order)]}
        return embeddings(with_nan_errors(rows, outputs), outputs)

    def _batches(
        self, weights: Weights, passages: list[list[int]], advance: Callable[[int], None]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the places of some passages, and their vectors."""
        lengths, mesh = np.array(list(map(len, passages)), int), self._network.mesh
        order, devices = np.argsort(-lengths, kind="stable"), len(mesh.local_devices)

        def size_for(length: int, left: int) -> int:
            return self._rows_each(length, -(-left // devices)) * devices

        # Hosts must run the same shapes in the same order, so each runs as many as any needs.
        needs = hosts.largest(batching.needing(lengths))
        for first, size, length in batching.batches(needs, size_for):
            chosen = order[first : first + size]
            placement = Placement(self._rows, size // devices * mesh.size)
            batch = placement.put(_padded([passages[at] for at in chosen], size, length))
            with compilations.storing():
                vectors = placement.take({"vector": self._compute(weights, batch)})["vector"]
            advance(len(chosen))
            yield chosen, vectors[: len(chosen)]

    def _rows_each(self, length: int, needed: int) -> int:
        """As many as the settings allow, and not many more than a device needs."""
        each = -(-self._settings.inference_batch_size // self._network.mesh.size)
        most = min(MAX_DEVICE_TOKENS // length, MAX_DEVICE_SCORES // length**2)
        return max(1, min(each, 1 << (needed - 1).bit_length(), most))


def _padded(passages: list[list[int]], size: int, length: int) -> Arrays:
    tokens, segments = np.zeros((2, size, length), np.int32)
    for row, passage in enumerate(passages):
        tokens[row, length - len(passage) :], segments[row, length - len(passage) :] = passage, 1
    return {"tokens": tokens, "segments": segments}

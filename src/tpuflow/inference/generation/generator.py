"""Shares requests out among this host's replicas, each of which runs in a thread of its own."""

import collections
import functools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from tpuflow.config.settings import Settings
from tpuflow.core.mixing import splitmix
from tpuflow.engine.memory import device_room
from tpuflow.engine.network import Network, Weights
from tpuflow.inference import layout
from tpuflow.inference.batching import padded_length
from tpuflow.inference.generation.paged_runner import PagedRunner
from tpuflow.inference.generation.replica import Replica
from tpuflow.inference.generation.runner import Runner
from tpuflow.inference.generation.sequences import Backlog, Extent, Request, Sequence
from tpuflow.inference.generation.slot_runner import SlotRunner
from tpuflow.inference.generation.vocabulary import Vocabulary

LOGITS_COPIES = 4  # in float32, while a token is picked
REPLICA_TOKENS = 2**13  # of work, for which it pays to compile for one more replica


def runner_for(settings: Settings, network: Network, replicas: int, resident: float = 0) -> Runner:
    """`network` is on the mesh of one replica. `resident` is what else each device holds."""
    mesh, asked = network.mesh, settings.predict.batch_size
    rows = -(-asked // replicas) if asked else network.runtime.kernels.paging.most_rows
    free = device_room(settings, mesh) - resident
    logits = LOGITS_COPIES * 4 * network.task.signature.outputs
    rows = min(rows, 1 << int(layout.WORKING_SHARE * free / logits / 2).bit_length())
    room = layout.cache_room(network, mesh.shape, free)
    return (PagedRunner if layout.paged_heads(network) else SlotRunner)(network, rows, room)


class Generator:
    """The hosts of one replica are a team. They must be given the same requests."""

    def __init__(
        self, settings: Settings, network: Network, vocabulary: Vocabulary, resident: float = 0
    ) -> None:
        meshes = layout.replicas(network.mesh)
        self.team = layout.team_of(meshes)
        self._meshes = [mesh for mesh in meshes if mesh.local_devices]

        @functools.cache
        def replica(number: int) -> Replica:
            own = network.on(self._meshes[number])
            return Replica(runner_for(settings, own, len(meshes), resident), vocabulary)

        self._replica, self.counts = replica, collections.Counter[str]()

    def generate(
        self, weights: Weights, groups: Iterable[list[Request]], advance: Callable[[int], None]
    ) -> Iterator[list[list[Sequence]]]:
        """Yield the samples of each group's requests, in order. Later groups run meanwhile."""
        feed, ended = _Feed(iter(groups), len(self._meshes)), queue.SimpleQueue[object]()
        replicas, threads = [self._replica(n) for n in range(feed.replicas)], []

        def work(replica: Replica) -> None:
            try:
                own = _views(weights, replica.runner.network.mesh)
                for sequences in replica.steps(own, Backlog(feed.take)):
                    if feed.is_closed:
                        break
                    if sequences:
                        ended.put(sequences)
                ended.put(None)
            except BaseException as error:
                ended.put(error)
            finally:
                replica.runner.clear()

        for replica in replicas:
            replica.runner.counts.clear()
            threads.append(threading.Thread(target=work, args=(replica,), daemon=True))
            threads[-1].start()
        try:
            for _ in threads:
                while news := ended.get():
                    if isinstance(news, BaseException):
                        raise news
                    assert isinstance(news, list)
                    advance(feed.count_off(news))
                    yield from feed.finished()
            yield from feed.finished()
        finally:
            feed.is_closed = True
            for thread in threads:
                thread.join()
        self.counts = sum((it.runner.counts for it in replicas), collections.Counter[str]())


class _Feed:
    """Reads a group only once a replica asks for more."""

    def __init__(self, groups: Iterator[list[Request]], replicas: int) -> None:
        self._groups, self._lock, self.is_closed = groups, threading.Lock(), False
        self._waiting = collections.deque[list[Sequence]]()
        self._open: dict[int, list[list[Sequence]]] = {}
        self._left, self._read, self._yielded = collections.Counter[int](), 0, 0
        self._rows = self._length = self._new_tokens = self._tokens = 0
        while self._tokens < replicas * REPLICA_TOKENS and self._read_group():
            pass
        self.replicas = max(1, min(replicas, self._rows, self._tokens // REPLICA_TOKENS))

    def take(self) -> tuple[list[Sequence], Extent]:
        with self._lock:
            while not self._waiting and self._read_group():
                pass
            extent = Extent(-(-self._rows // self.replicas), self._length, self._new_tokens)
            return self._waiting.popleft() if self._waiting else [], extent

    def count_off(self, ended: list[Sequence]) -> int:
        """Return for how many requests these stand."""
        with self._lock:
            self._left.subtract(it.group for it in ended)
        return sum(it.key is it.request.key for it in ended)

    def finished(self) -> Iterator[list[list[Sequence]]]:
        while self._yielded < self._read and not self._left[self._yielded]:
            self._yielded += 1
            yield self._open.pop(self._yielded - 1)

    def _read_group(self) -> bool:
        if (requests := next(self._groups, None)) is None:
            return False
        samples = [[*_samples(request, self._read)] for request in requests]
        for prompt, _, options in requests:
            self._rows += options.samples
            self._tokens += options.samples * (len(prompt) + options.max_new_tokens)
            self._length = max(self._length, len(prompt) + options.max_new_tokens)
            self._new_tokens = max(self._new_tokens, options.max_new_tokens)
        self._open[self._read], self._left[self._read] = samples, sum(map(len, samples))
        self._read += 1
        # Long ones first, and those together that begin alike.
        self._waiting.extend(
            sorted(samples, key=lambda it: (-padded_length(it[0].length), it[0].request.prompt))
        )
        return True


def _samples(request: Request, group: int) -> Iterator[Sequence]:
    """The first is the same however many there are."""
    yield Sequence(request, request.key, group)
    for number in range(1, request.options.samples):
        key = splitmix(request.key.view(np.uint64) + np.uint64(number))
        yield Sequence(request, key.view(np.uint32), group)


def _views(weights: Weights, mesh: Mesh) -> Weights:
    """One replica's part of the weights, with no copy."""

    def view(array: jax.Array) -> jax.Array:
        assert isinstance(array.sharding, NamedSharding)
        shards = [it.data for it in array.addressable_shards if it.device in mesh.local_devices]
        placed = NamedSharding(mesh, array.sharding.spec)
        return jax.make_array_from_single_device_arrays(array.shape, placed, shards)

    return jax.tree.map(view, weights)

"""What holds the KV cache of one replica, and decides which sequences each step works on."""

import abc
import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from tpuflow.engine import compilations
from tpuflow.engine.network import Network, Weights
from tpuflow.inference.generation.sequences import Backlog, Sequence
from tpuflow.parallel import sharding


class Step(NamedTuple):
    rows: list[Sequence | None]  # None for an idle slot
    logits: jax.Array  # (rows, vocabulary), of each one's next token


class Programs:
    """Runs jitted functions, and has each stored the first time that it meets some shapes."""

    def __init__(self) -> None:
        self.known = set[tuple[Any, ...]]()

    def run(self, shapes: tuple[Any, ...], program: Callable[..., Any], *arguments: Any) -> Any:
        if shapes in self.known:
            return program(*arguments)
        self.known.add(shapes)
        with compilations.storing():
            return program(*arguments)


class Runner(abc.ABC):
    def __init__(self, network: Network, most_rows: int, room: float) -> None:
        """`room` is what each device has for the cache, in bytes."""
        self.network, self.most_rows, self.room = network, most_rows, room
        self.everywhere, self.programs = sharding.replicated(network.mesh), Programs()
        self.counts = collections.Counter[str]()

    @abc.abstractmethod
    def step(self, weights: Weights, backlog: Backlog) -> Step | None:
        """Return nothing once no sequence is left."""

    @abc.abstractmethod
    def release(self, sequence: Sequence) -> None: ...

    @abc.abstractmethod
    def clear(self) -> None:
        """Forget every sequence, and free the cache."""

    @abc.abstractmethod
    def traced(self, rows: int, length: int, new_tokens: int) -> dict[str, jax.stages.Traced]:
        """`prefill` and `decode`, from shapes alone, for so many rows of that length in all."""

"""What gives the results for spans of prepared rows, and how hosts share those spans out."""

import abc
import collections
from collections.abc import Callable, Iterator

import jax
import pyarrow as pa

from tpuflow.data.blocks import Blocks
from tpuflow.engine.network import Weights

Advance = Callable[[int], None]  # hears of rows that are done, on all hosts together
Answers = Iterator[tuple[pa.Table, pa.Table]]  # rows, with their results


class Answerer(abc.ABC):
    @abc.abstractmethod
    def traced(self) -> jax.stages.Traced:
        """The program that takes the most memory, from shapes alone."""

    @abc.abstractmethod
    def answer(
        self, weights: Weights, blocks: Blocks, spans: list[range], advance: Advance
    ) -> Iterator[tuple[int, Answers]]:
        """Yield the spans that this host is to store, by number. Every host must get to the end."""

    def warm_up(self, weights: Weights) -> int:
        """Compile for `answer_now`, and return the most rows that it takes at once."""
        raise NotImplementedError

    def answer_now(self, weights: Weights, rows: pa.Table) -> pa.Table:
        """For a server, on one host."""
        raise NotImplementedError

    def summary(self) -> str:
        """Of this host's work, for the log."""
        return ""


class InTurns(Answerer):
    """For a program that all hosts run together. Each takes one span in a turn."""

    @abc.abstractmethod
    def answer_span(
        self, weights: Weights, blocks: Blocks, span: range, longest: int, advance: Advance
    ) -> Answers:
        """`longest` is the most rows that any host has."""

    def answer(
        self, weights: Weights, blocks: Blocks, spans: list[range], advance: Advance
    ) -> Iterator[tuple[int, Answers]]:
        count, own = jax.process_count(), jax.process_index()
        for first in range(0, len(spans), count):
            turn = spans[first : first + count]
            span, longest = turn[own] if own < len(turn) else range(0), max(map(len, turn))
            answers = self.answer_span(
                weights,
                blocks,
                span,
                longest,
                lambda rows, turn=turn: advance(rows * len(turn)),  # type: ignore[misc]
            )
            if span:
                yield first + own, answers
            collections.deque(answers, 0)

"""What is asked of a model, and each answer while it grows."""

import collections
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tpuflow.config.settings import PredictSettings


class Request(NamedTuple):
    prompt: list[int]
    key: np.ndarray  # the data of its random key
    options: PredictSettings


@dataclass(eq=False)
class Sequence:
    """One sample of one request."""

    request: Request
    key: np.ndarray
    group: int
    new: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    likeliest: list[tuple[list[int], list[float]]] = field(default_factory=list)
    finish: str = ""  # `stop` or `length`
    error: str = ""
    # Only while it runs.
    met: np.ndarray | None = None  # a bit for each token that would be a repeat
    matcher: Any = None  # of its JSON schema

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.new)

    @property
    def steps_left(self) -> int:
        return self.request.options.max_new_tokens - len(self.new)


class Extent(NamedTuple):
    """The most that a replica has to provide for, of all that has been asked so far."""

    rows: int = 0
    length: int = 0  # of a prompt with all of its new tokens
    new_tokens: int = 0


class Backlog:
    """The sequences that wait for one replica. `take` gives the samples of one more request."""

    def __init__(self, take: Callable[[], tuple[list[Sequence], Extent]]) -> None:
        self._take, self.extent = take, Extent()
        self.waiting = collections.deque[Sequence]()

    def first(self) -> Sequence | None:
        if not self.waiting:
            more, self.extent = self._take()
            self.waiting.extend(more)
        return self.waiting[0] if self.waiting else None

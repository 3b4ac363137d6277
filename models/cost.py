"""What training on one row asks of a device, so that a run can be planned without a compiler."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Matmul(NamedTuple):
    """Matmuls of one shape of the forward pass, each (height, depth) by (depth, width)."""

    height: float
    depth: int
    width: int
    times: float = 1
    with_weights: bool = True  # so that a batch's rows stack into one matmul
    backward: float = 2  # the work of its gradients, against its own
    redone: tuple[str, ...] = ()  # the rematerialisation policies that compute it twice
    is_fused: bool = False  # into an attention kernel, which never stores the scores

    @property
    def flops(self) -> float:
        return 2 * self.height * self.depth * self.width * self.times


class Values(NamedTuple):
    """A count of numbers in the compute type."""

    whole: float = 0
    split: float = 0  # over the mesh's `tensor` axis

    def on_one_of(self, ways: int) -> float:
        return self.whole + self.split / ways


NO_VALUES = Values()


@dataclass(frozen=True)
class CostModel:
    matmuls: tuple[Matmul, ...]
    # By rematerialisation policy, from the fastest to the leanest.
    kept: Mapping[str, Values]  # for the backward pass
    working: Mapping[str, Values]  # beside those, at the worst moment
    gathered: float = 0  # weights that a device holds whole at once, for any number of rows
    exchanged: float = 0  # values that the `tensor` axis sums in a forward pass
    looked_up: float = 0  # values that a row takes from embedding tables
    tensor_ways: tuple[int, ...] = (1,)  # that are worth trying
    is_rough: bool = False  # so that only the compiler can call a case hopeless
    offloaded: Values = NO_VALUES  # that the policy `offload` keeps in the host's memory
    head: Matmul | None = None  # that of `matmuls` which the loss may fuse with its gradient

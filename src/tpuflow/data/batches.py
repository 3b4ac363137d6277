"""Reads one host's rows of each training batch, with the blocks of later steps on their way."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tpuflow.data.batch_order import BatchOrder, MixedOrder
from tpuflow.data.blocks import Blocks
from tpuflow.data.prefetch import REQUESTS
from tpuflow.models.contracts import MASK, Arrays, weights_of
from tpuflow.models.tasks.base import Task

# Reading ahead stops at whichever comes first. Images need many blocks a step, and tables few.
BLOCKS_AHEAD, STEPS_AHEAD = 2 * REQUESTS, 64


class _Step(NamedTuple):
    block_of: np.ndarray  # by slot
    row_of: np.ndarray
    blocks: dict[int, Future[Arrays]]


def host_batches(
    blocks: Blocks,
    task: Task,
    order: BatchOrder | MixedOrder,
    slots: np.ndarray,
    steps: Iterable[int],
) -> Iterator[Arrays]:
    def encoded(block: int) -> Arrays:
        rows = blocks.read(block)
        return task.encode(rows) | {MASK: weights_of(rows)}

    pool = ThreadPoolExecutor(REQUESTS, "blocks")
    # A small split is then read once, and so is a block that a lane of a mixture comes back to.
    fetch = functools.lru_cache(2 * order.lanes + 2)(lambda block: pool.submit(encoded, block))
    try:
        yield from map(_gathered, _begun_early((order.locate(s, slots) for s in steps), fetch))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _begun_early(
    located: Iterable[tuple[np.ndarray, np.ndarray]], fetch: Callable[[int], Future[Arrays]]
) -> Iterator[_Step]:
    """Yield each step once the blocks of the steps after it have been asked for."""
    steps = collections.deque[_Step]()
    held: dict[int, Future[Arrays]] = {}  # all that those steps need
    uses = collections.Counter[int]()
    for block_of, row_of in located:
        needed = np.unique(block_of).tolist()
        held |= {block: fetch(block) for block in needed if block not in held}
        uses.update(needed)
        steps.append(_Step(block_of, row_of, {block: held[block] for block in needed}))
        while len(steps) > STEPS_AHEAD or len(held) - len(steps[0].blocks) >= BLOCKS_AHEAD:
            yield (step := steps.popleft())
            uses.subtract(step.blocks.keys())
            for block in (block for block in step.blocks if not uses[block]):
                del held[block], uses[block]
    yield from steps


def _gathered(step: _Step) -> Arrays:
    blocks = {block: future.result() for block, future in step.blocks.items()}
    batch = {
        name: np.empty((len(step.row_of), *like.shape[1:]), like.dtype)
        for name, like in next(iter(blocks.values())).items()
    }
    for block, arrays in blocks.items():
        inside = np.flatnonzero(step.block_of == block)
        for name, array in arrays.items():
            batch[name][inside] = array[step.row_of[inside]]
    return batch

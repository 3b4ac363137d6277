"""Reads one host's rows of each training batch."""

import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tpuflow.data.batch_order import BatchOrder, MixedOrder
from tpuflow.data.blocks import Blocks
from tpuflow.models.contracts import MASK, Arrays, weights_of
from tpuflow.models.tasks.base import Task

READERS = 16


def host_batches(
    blocks: Blocks,
    task: Task,
    order: BatchOrder | MixedOrder,
    slots: np.ndarray,
    steps: Iterable[int],
) -> Iterator[Arrays]:
    @functools.lru_cache(2 * order.lanes + 2)
    def encoded(block: int) -> Arrays:
        rows = blocks.read(block)
        return task.encode(rows) | {MASK: weights_of(rows)}

    with ThreadPoolExecutor(READERS, "blocks") as pool:
        held: dict[int, Arrays] = {}
        for step in steps:
            block_of, row_of = order.locate(step, slots)
            needed = np.unique(block_of).tolist()
            fetched = {block: pool.submit(encoded, block) for block in needed if block not in held}
            held = {b: fetched[b].result() if b in fetched else held[b] for b in needed}
            batch = {
                name: np.empty((len(slots), *like.shape[1:]), like.dtype)
                for name, like in held[needed[0]].items()
            }
            for block, arrays in held.items():
                inside = np.flatnonzero(block_of == block)
                for name, array in arrays.items():
                    batch[name][inside] = array[row_of[inside]]
            yield batch

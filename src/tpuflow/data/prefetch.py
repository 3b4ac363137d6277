"""Does work ahead, in a thread: the next batches while the devices are at this one."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
DEPTH = 4


def prefetch(items: Iterable[Item]) -> Generator[Item, None, None]:
    source = iter(items)
    pool = ThreadPoolExecutor(1, "prefetch")
    try:
        ahead = collections.deque(pool.submit(next, source, None) for _ in range(DEPTH))
        while (item := ahead.popleft().result()) is not None:
            ahead.append(pool.submit(next, source, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)


def in_background(work: Callable[[], Item]) -> Callable[[], Item]:
    """Begin the work, and return a function that waits for its result."""
    pool = ThreadPoolExecutor(1, "background")
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future.result

"""Does work ahead, in threads: the next batches while the devices are at this one."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
DEPTH = 4
REQUESTS = 32  # in flight: at 30 ms for each block of 2 MiB, they bring up to 2 GB a second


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


def read_ahead(
    read: Callable[[Item], Result], items: Iterable[Item], depth: int = REQUESTS
) -> Generator[Result, None, None]:
    """Like `map`, with `depth` calls at a time, and never more results than that waiting."""
    pool = ThreadPoolExecutor(depth, "read-ahead")
    try:
        begun = (pool.submit(read, item) for item in items)
        ahead = collections.deque(itertools.islice(begun, depth))
        while ahead:
            result = ahead.popleft().result()
            ahead.extend(itertools.islice(begun, 1))
            yield result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def in_background(work: Callable[[], Item]) -> Callable[[], Item]:
    """Begin the work, and return a function that waits for its result."""
    pool = ThreadPoolExecutor(1, "background")
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future.result

"""Turns SIGTERM on any host into one step at which all hosts save and leave."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

_watched = threading.Event()


def is_watched() -> bool:
    """Whether SIGTERM would now make the hosts save."""
    return _watched.is_set()


@contextlib.contextmanager
def watch() -> Iterator[Callable[[int], bool]]:
    """Give a function to call after every step, which says whether to stop there."""
    with contextlib.ExitStack() as stack:
        _watched.set()
        stack.callback(_watched.clear)
        if jax.process_count() > 1:  # JAX's own service has taken the signal
            yield multihost_utils.reached_preemption_sync_point
            return
        asked = threading.Event()
        before = signal.signal(signal.SIGTERM, lambda *_: asked.set())
        stack.callback(signal.signal, signal.SIGTERM, before)
        yield lambda _: asked.is_set()

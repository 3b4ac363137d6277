"""Turns SIGTERM on any host into one step at which all hosts save and leave."""

import contextlib
import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

from tpuflow.core import progress

_watched = threading.Event()


def is_watched() -> bool:
    """Whether SIGTERM would now make the hosts save."""
    return _watched.is_set()


@contextlib.contextmanager
def watch() -> Iterator[Callable[[], bool]]:
    """Give a function to call after every step, which says whether to stop there."""
    with contextlib.ExitStack() as stack:
        _watched.set()
        stack.callback(_watched.clear)
        asked, alone = threading.Event(), jax.process_count() == 1
        if alone:  # else JAX's own service has taken the signal
            before = signal.signal(signal.SIGTERM, lambda *_: asked.set())
            stack.callback(signal.signal, signal.SIGTERM, before)
        progress.tell_runner("saver", pid=os.getpid())
        stack.callback(progress.tell_runner, "saver gone", pid=os.getpid())
        # Calls count from 1, not from the step, or JAX would miss a signal before the first.
        reached = map(multihost_utils.reached_preemption_sync_point, itertools.count(1))
        yield asked.is_set if alone else reached.__next__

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

SPOT_NOTICE_SECONDS = 15  # that GKE leaves a pod, whatever grace period it asks for

_watched = threading.Event()


def is_watched() -> bool:
    """Whether SIGTERM would now make the hosts save."""
    return _watched.is_set()


@contextlib.contextmanager
def watch() -> Iterator[Callable[[], bool]]:
    """Give a function that says whether to stop. All hosts must call it at the same places, and it
    turns true for good at the first call that none of them had made when the signal came."""
    with contextlib.ExitStack() as stack:
        _watched.set()
        stack.callback(_watched.clear)
        asked, alone = threading.Event(), jax.process_count() == 1
        if alone:  # else JAX's own service has taken the signal
            before = signal.signal(signal.SIGTERM, lambda *_: asked.set())
            stack.callback(signal.signal, signal.SIGTERM, before)
        progress.tell_runner("saver", pid=os.getpid())
        stack.callback(progress.tell_runner, "saver gone", pid=os.getpid())
        calls = itertools.count(1)  # not from the step, or JAX would miss a signal before the first

        def must_leave() -> bool:
            if not alone and multihost_utils.reached_preemption_sync_point(next(calls)):
                asked.set()
            return asked.is_set()

        yield must_leave

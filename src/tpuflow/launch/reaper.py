"""Runs a program for as long as its own standard input stays open, and leaves none of it behind.

`python -m` this, with the program. A byte on standard input asks it to stop or kills it.
"""

import contextlib
import ctypes
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

MODULE = "tpuflow.launch.reaper"
ALIVE, STOP, KILL = b".", b"s", b"k"
KILL_SIGNAL = signal.SIGUSR1
SAVE_SECONDS = 300  # between being asked to stop and being killed
_SET_CHILD_SUBREAPER = 36


def keep(
    command: Sequence[str], when_alone: bytes, silence: float = math.inf, **options: Any
) -> int:
    """Return its exit status. `when_alone` is the order once the input ends, or stays silent."""
    if sys.platform == "linux":  # so that processes whose parent ends stay within reach
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    orders = bytearray()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: orders.extend(STOP))
    signal.signal(KILL_SIGNAL, lambda *_: orders.extend(KILL))
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
    inputs, heard, deadline, told = [0], time.monotonic(), math.inf, set[int]()
    try:
        # A shell ends at SIGTERM, while the program that it has started may still be saving.
        while child.poll() is None or (deadline < math.inf and _descendants()):
            if select.select(inputs, [], [], 0.1)[0]:
                said, heard = os.read(0, 4096), time.monotonic()
                orders.extend(said.replace(ALIVE, b"") if said else when_alone)
                inputs = inputs if said else []
            elif inputs and time.monotonic() - heard > silence:
                orders.extend(when_alone)
                inputs = []
            if KILL in orders or time.monotonic() > deadline:
                break
            if STOP in orders:
                deadline = min(deadline, time.monotonic() + SAVE_SECONDS)
                # An adopted process may have a group of its own, as `timeout` does.
                for group in {child.pid, *_groups_of(_children().get(os.getpid(), ()))} - told:
                    _signal_group(group, signal.SIGTERM)
                    told.add(group)
            _bury_adopted(child.pid)
    finally:
        _signal_group(child.pid, signal.SIGKILL)
        while left := _descendants():  # such as torchrun's, which have groups of their own
            for process in left:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
            time.sleep(0.02)
    status = child.wait()
    return 128 - status if status < 0 else status


def _signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def _bury_adopted(child: int) -> None:
    """Else they would seem alive to a script that waits for them."""
    with contextlib.suppress(ChildProcessError, AttributeError):  # macOS adopts none
        while (
            ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ) and ended.si_pid != child:
            os.waitpid(ended.si_pid, 0)


def _groups_of(processes: Iterable[int]) -> Iterator[int]:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            yield os.getpgid(process)


def _children() -> dict[int, list[int]]:
    """The living processes, by their parent."""
    children: dict[int, list[int]] = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            state, parent = file.read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(file.parent.name))
    return children


def _descendants() -> list[int]:
    children = _children()
    found = list(children.get(os.getpid(), ()))
    for process in found:
        found += children.get(process, ())
    return found


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1:], KILL))

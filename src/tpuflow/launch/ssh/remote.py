"""What `ssh` runs on each host. It greets, takes its order, and keeps the worker."""

import contextlib
import fcntl
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import tpuflow
from tpuflow.core.lifeline import Lifeline
from tpuflow.launch import reaper
from tpuflow.launch.addresses import free_ports
from tpuflow.launch.tails import tail_of

MODULE = "tpuflow.launch.ssh.remote"
GREETING = "tpuflow greets: "  # which tells its line from what a login script prints
TAIL_BYTES = 3000


def main() -> int:
    print(GREETING + json.dumps(_greeting()), flush=True)
    line = bytearray()
    while (byte := os.read(0, 1)) not in (b"\n", b""):  # unbuffered, for the reaper reads the rest
        line += byte
    if not line.startswith(b"{"):
        return 0
    order = json.loads(line)
    # Not to the connection, whose loss would then end the worker before it has saved.
    with tempfile.TemporaryFile() as log, Lifeline() as lifeline, _taken_over(order["name"]):
        environment = os.environ | order["environment"] | lifeline.environment
        command = [sys.executable, "-P", *order["arguments"]]
        status = reaper.keep(
            command, reaper.STOP, order["silence"], env=environment, stdout=log, stderr=log
        )
        with contextlib.suppress(OSError):
            os.write(2, tail_of(log, TAIL_BYTES).encode())
    return status


def _greeting() -> dict[str, Any]:
    """The address that ssh came in at is the host's own, even behind a tunnel or a public one."""
    address = os.environ["SSH_CONNECTION"].split()[2]
    return {"version": tpuflow.__version__, "address": address, "port": free_ports(address, 1)[0]}


@contextlib.contextmanager
def _taken_over(name: str) -> Iterator[None]:
    """End the worker of a lost connection, which would still hold the chips."""
    path = os.path.join(tempfile.gettempdir(), f"tpuflow-{os.getuid()}-{name}.lock")
    lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            with contextlib.suppress(ValueError, ProcessLookupError):
                os.kill(int(os.pread(lock, 20, 0)), reaper.KILL_SIGNAL)
            time.sleep(0.2)
    os.pwrite(lock, f"{os.getpid():<20}".encode(), 0)
    try:
        yield
    finally:
        os.truncate(lock, 0)  # for another process may get this id


if __name__ == "__main__":
    sys.exit(main())

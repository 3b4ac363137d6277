"""The hosts of a command learn each other's addresses, through storage on every platform."""

import os
import secrets
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tpuflow.core import progress, storage
from tpuflow.core.errors import Interrupted
from tpuflow.core.manifests import Manifest
from tpuflow.launch.addresses import free_ports
from tpuflow.launch.peers import Peers
from tpuflow.runs.job import (
    ATTEMPT_FOLDER,
    RESTARTED_FILE,
    Job,
    join_seconds,
)


class Host(Manifest):
    FORMAT = "host"

    address: str
    ports: tuple[int, int, int]  # free ones, for PyTorch, JAX and TensorFlow
    start: str = ""  # tells a restarted worker's record from the first, whose ports may be the same


class Meeting(NamedTuple):
    hosts: list[Host]
    own: int


def meet(job: Job, peers: Peers | None) -> Meeting:
    count, folder = job.run.settings.hardware.hosts, job.uri(ATTEMPT_FOLDER, "hosts")
    uris, me = (
        [storage.join(folder, str(number)) for number in range(count)],
        _this_host(peers, count),
    )
    # Where the platform has not numbered the hosts, each takes the first number that is free.
    numbers = [peers.host] if peers else range(count)
    index = next(
        (number for number in numbers if storage.create(uris[number], me.to_bytes())), None
    )
    if index is None:
        storage.write(job.uri(ATTEMPT_FOLDER, RESTARTED_FILE), b"")
        raise Interrupted("This worker was restarted alone, so the whole job must start again.")
    seconds = join_seconds()
    began = time.monotonic()
    while (present := _count(folder)) < count:
        if (waited := time.monotonic() - began) > seconds:
            raise Interrupted(f"Only {present} of {count} hosts had started after {seconds} s.")
        _pause(waited)
    with ThreadPoolExecutor(16) as pool:
        return Meeting(list(pool.map(Host.read, uris)), index)


def part(job: Job, meeting: Meeting, is_stopped: Callable[[], bool]) -> bool:
    """Wait for all hosts to finish, since Vertex ends a job, as a success, with its first host.

    Return False if the job is stopped first.
    """
    folder, began = job.uri(ATTEMPT_FOLDER, "finished"), time.monotonic()
    storage.write(storage.join(folder, str(meeting.own)), b"")
    while _count(folder) < len(meeting.hosts):
        if is_stopped():
            return False
        _pause(time.monotonic() - began)
    return True


def _count(folder: str) -> int:
    return sum(map(str.isdigit, storage.children(folder)))


def _pause(waited: float) -> None:
    progress.mark("waiting for the other hosts")
    time.sleep(min(5, 0.05 + waited / 10))


def _this_host(peers: Peers | None, count: int) -> Host:
    if count == 1 or (peers and peers.coordinator.startswith("127.")):
        address = "127.0.0.1"
    elif connection := os.environ.get("SSH_CONNECTION"):
        address = connection.split()[2]
    else:
        address = socket.gethostbyname(socket.gethostname())
    pytorch, jax, tensorflow = free_ports(address, 3)
    return Host(address=address, ports=(pytorch, jax, tensorflow), start=secrets.token_hex(8))

"""The hosts of a command learn each other's addresses, through storage on every platform."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tpuflow.components.launch.addresses import free_ports
from tpuflow.components.launch.job import ATTEMPT_FOLDER, JOIN_SECONDS, JOIN_SECONDS_VARIABLE, Job
from tpuflow.components.launch.peers import Peers
from tpuflow.core import progress, storage
from tpuflow.core.errors import Interrupted
from tpuflow.core.manifests import Manifest


class Host(Manifest):
    FORMAT = "host"

    address: str
    ports: tuple[int, int, int]  # free ones, for PyTorch, JAX and TensorFlow


class Meeting(NamedTuple):
    hosts: list[Host]
    own: int


def meet(job: Job, peers: Peers | None) -> Meeting:
    count, folder = job.run.settings.hardware.hosts, job.uri(ATTEMPT_FOLDER, "hosts")
    uris, me = (
        [storage.join(folder, str(number)) for number in range(count)],
        _this_host(peers, count),
    )
    if peers:
        me.write(uris[own := peers.host])
    else:  # the platform has not numbered them
        own = next(number for number, uri in enumerate(uris) if storage.create(uri, me.to_bytes()))
    seconds = int(os.environ.get(JOIN_SECONDS_VARIABLE, JOIN_SECONDS))
    began = time.monotonic()
    while (present := sum(map(str.isdigit, storage.children(folder)))) < count:
        if (waited := time.monotonic() - began) > seconds:
            raise Interrupted(f"Only {present} of {count} hosts had started after {seconds} s.")
        progress.mark("waiting for the other hosts")
        time.sleep(min(5, 0.05 + waited / 10))
    with ThreadPoolExecutor(16) as pool:
        return Meeting(list(pool.map(Host.read, uris)), own)


def _this_host(peers: Peers | None, count: int) -> Host:
    if count == 1 or (peers and peers.coordinator.startswith("127.")):
        address = "127.0.0.1"
    elif connection := os.environ.get("SSH_CONNECTION"):
        address = connection.split()[2]
    else:
        address = socket.gethostbyname(socket.gethostname())
    pytorch, jax, tensorflow = free_ports(address, 3)
    return Host(address=address, ports=(pytorch, jax, tensorflow))

"""How much of a device's memory a job may plan with."""

import os

from jax.sharding import Mesh

from tpuflow.config.hardware import Accelerator
from tpuflow.config.settings import Settings
from tpuflow.parallel.sharding import platform_of

# The rest is for waiting batches, and on a CPU for all else that runs there.
USABLE_SHARE = {"cpu": 0.5, "gpu": 0.7, "tpu": 0.95}


def device_bytes(slice_: Accelerator) -> int:
    """A CPU's devices share this machine's memory."""
    if slice_.platform != "cpu":
        return slice_.bytes_per_device
    return _host_bytes() // slice_.devices


def usable_bytes(slice_: Accelerator) -> float:
    return device_bytes(slice_) * USABLE_SHARE[slice_.platform]


def device_room(settings: Settings, mesh: Mesh) -> float:
    memory, platform = settings.hardware.bytes_per_device, platform_of(mesh)
    if platform == "cpu":
        memory = _host_bytes() // settings.hardware.devices
    elif not memory:  # a model that a user has loaded, on whatever this machine has
        memory = mesh.local_devices[0].memory_stats()["bytes_limit"]
    return memory * USABLE_SHARE[platform]


def _host_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

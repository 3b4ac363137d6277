"""What estimates need to know of a chip. benchmarks/step_times.py sets the efficiencies."""

import os
from typing import NamedTuple

from tpuflow.config.hardware import Accelerator
from tpuflow.engine.memory import device_bytes

CORE_FLOPS, CPU_BYTES_PER_SECOND = 4e10, 1e10
GPU_SHARE = 0.75  # of its memory, which is what JAX takes


class Traits(NamedTuple):
    efficiency: float  # the share of its peak that large matrix products reach
    tile: int  # the side of its matrix unit
    link_gb_per_s: int  # to its neighbours, all links and both directions together
    network_gbit_per_s: float  # to other slices, or for a GPU to other hosts
    watts: int
    usable_gib: float = 0  # of each device, as the TPU compiler states it


TRAITS = {
    "v2": Traits(0.70, 128, 496, 25, 221, 7.48),
    "v3": Traits(0.70, 128, 656, 25, 220, 15.48),
    "v4": Traits(0.705, 128, 600, 50, 170, 30.75),
    "v5e": Traits(0.755, 128, 400, 25, 66, 15.75),
    "v5p": Traits(0.76, 128, 1200, 50, 331, 95.73),
    "v6e": Traits(0.60, 256, 800, 100, 153, 31.24),
    "tpu7x": Traits(0.60, 256, 1200, 100, 1000, 94.74),
    "l4": Traits(0.55, 16, 32, 12.5, 72),
    "a100": Traits(0.70, 16, 600, 12.5, 400),
    "a100-80gb": Traits(0.70, 16, 600, 12.5, 400),
    "h100": Traits(0.60, 16, 900, 100, 700),
    "h200": Traits(0.60, 16, 900, 400, 700),
    "b200": Traits(0.55, 16, 1800, 400, 1000),
    "cpu": Traits(0.80, 8, 20, 80, 0),
}


def room(slice_: Accelerator) -> float:
    """Return the bytes that a program may use on each device."""
    if slice_.platform == "tpu":
        return TRAITS[slice_.chip.name].usable_gib * 2**30
    return device_bytes(slice_) * (GPU_SHARE if slice_.platform == "gpu" else 1)


def rates(slice_: Accelerator) -> tuple[float, float]:
    """Return each device's peak operations, and bytes of memory traffic, in a second."""
    chip = slice_.chip
    if slice_.platform == "cpu":  # whose devices share this machine
        return CORE_FLOPS * (
            os.cpu_count() or 1
        ) / slice_.devices, CPU_BYTES_PER_SECOND / slice_.devices
    return chip.peak_tflops * 1e12 / chip.devices, chip.memory_gb_per_s * 1e9 / chip.devices

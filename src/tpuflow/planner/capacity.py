"""The memory and the rates that estimates count on, for each device of a slice."""

import os

from tpuflow.config.hardware import Accelerator
from tpuflow.engine.memory import device_bytes

CORE_FLOPS, CPU_BYTES_PER_SECOND = 4e10, 1e10
GPU_SHARE = 0.75  # of its memory, which is what JAX takes


def room(slice_: Accelerator) -> float:
    """Return the bytes that a program may use on each device."""
    if slice_.platform == "tpu":
        return slice_.chip.usable_gib * 2**30
    return device_bytes(slice_) * (GPU_SHARE if slice_.platform == "gpu" else 1)


def rates(slice_: Accelerator) -> tuple[float, float]:
    """Return each device's peak operations, and bytes of memory traffic, in a second."""
    chip = slice_.chip
    if slice_.platform == "cpu":  # whose devices share this machine
        return CORE_FLOPS * (
            os.cpu_count() or 1
        ) / slice_.devices, CPU_BYTES_PER_SECOND / slice_.devices
    return (
        chip.speed.peak_tflops * 1e12 / chip.devices,
        chip.speed.memory_gb_per_s * 1e9 / chip.devices,
    )

"""The machines that Vertex AI offers for training and for serving."""

import math
from typing import Any

from tpuflow.config import hardware
from tpuflow.config.hardware import Accelerator
from tpuflow.config.settings import Settings
from tpuflow.core import storage
from tpuflow.core.errors import InputError

STEP_HOURS = 168
SERVING_CPUS, SERVING_GB_PER_CPU = (2, 4, 8, 16, 32), {"standard": 3.75, "highmem": 6.5}
SUCCESSORS = {"v4": "v6e", "v5p": "v6e"}


def check(settings: Settings) -> None:
    slice_, launch = settings.hardware, settings.launch
    if not settings.vertex.project or not settings.vertex.region:
        raise InputError("vertex.project and vertex.region: are needed to start a job on Vertex.")
    if not is_offered(slice_):
        raise InputError(
            f"accelerator: Vertex does not offer {slice_.name}. The nearest that it does is "
            f"{_nearest(slice_)}."
        )
    if slice_.platform == "tpu" and launch.capacity == "flex-start":
        raise InputError("launch.capacity: Vertex has flex-start for GPUs only. Use on-demand.")
    if slice_.platform == "tpu" and launch.capacity == "spot" and slice_.hosts > 1:
        raise InputError(
            f"launch.capacity: Vertex has no spot TPUs of several hosts. Use on-demand, or the "
            f"one host of {slice_.chip.name}-8."
        )
    if launch.reservation and not launch.reservation.startswith("projects/"):
        raise InputError(
            "launch.reservation: Vertex needs the full name, as in "
            "projects/PROJECT/zones/ZONE/reservations/NAME."
        )


def doubt(settings: Settings) -> str:
    chip, region = settings.hardware.chip, settings.vertex.region
    regions = chip.vertex.regions.split() if chip.vertex else []
    if not regions or region in regions:
        return ""
    listed = ", ".join(regions)
    return f"As of October 2026 Vertex has {chip.name} in {listed}, but not in {region}."


def check_place(settings: Settings, key: str, place: str) -> None:
    if storage.scheme(place) != "gs":
        raise InputError(f"{key}: steps on Vertex cannot reach {place}. Use a gs:// location.")


def is_offered(slice_: Accelerator) -> bool:
    if not (offer := slice_.chip.vertex):
        return False
    if slice_.platform == "gpu":
        return slice_.chips_per_host >= offer.least_per_host
    is_usual = slice_.slices == 1 and slice_.chips.bit_count() == 1
    return is_usual and slice_.chips <= offer.largest_slice


def machine_spec(slice_: Accelerator) -> dict[str, Any]:
    offer, count = slice_.chip.vertex, slice_.chips_per_host
    assert offer
    machine = {"machineType": offer.machine.format(chips=count, cpus=12 * count)}
    if not offer.accelerator_type:
        return machine | {"tpuTopology": slice_.topology}
    count = count if slice_.platform == "gpu" else slice_.chips * slice_.chip.cores
    return machine | {"acceleratorType": offer.accelerator_type, "acceleratorCount": count}


def serving_machine(cpus: int, memory_gb: int) -> str:
    """The smallest that has both."""
    for count in SERVING_CPUS:
        for kind, each in SERVING_GB_PER_CPU.items():
            if count >= cpus and count * each >= memory_gb:
                return f"n1-{kind}-{count}"
    raise InputError(
        f"deploy.cpus and deploy.memory_gb: no n1 machine on Vertex has {cpus} CPUs and "
        f"{memory_gb} GB. Ask for at most 32 and 208."
    )


def _nearest(slice_: Accelerator) -> str:
    """Return the TPU nearest in peak speed, of the same kind where one is near enough."""
    if slice_.platform == "gpu":
        return f"{slice_.chip.name}-8"

    def distance(other: Accelerator) -> float:
        same = other.chip.name == SUCCESSORS.get(slice_.chip.name, slice_.chip.name)
        return abs(math.log2(other.peak_tflops / slice_.peak_tflops)) + (0 if same else 1)

    offered = filter(is_offered, map(hardware.accelerator, hardware.tpu_names()))
    return min(offered, key=distance).name

"""The machines that Vertex AI offers for training."""

import math
from typing import Any

from tpuflow.config import hardware
from tpuflow.config.hardware import Accelerator
from tpuflow.config.settings import Settings
from tpuflow.core import storage
from tpuflow.core.errors import InputError

TPU_MACHINES = {"v5e": "ct5lp-hightpu", "v6e": "ct6e-standard", "tpu7x": "tpu7x-standard"}
OLD_TPUS = {"v2": "TPU_V2", "v3": "TPU_V3"}
LARGEST_SLICE = {"v2": 256, "v3": 1024, "v5e": 256, "v6e": 256, "tpu7x": 1024}  # in chips
# As of October 2026. Regions are added often, so one that is missing is a doubt and no refusal.
TPU_REGIONS = {
    "v2": "us-central1 europe-west4 asia-east1",
    "v3": "us-central1 europe-west4 asia-east1",
    "v5e": "us-central1 us-east1 us-west1 us-west4",
    "v6e": "us-central1 us-east1 us-east5 us-south1 europe-west4 asia-northeast1 "
    "southamerica-west1",
    "tpu7x": "us-central1",
}
STEP_HOURS = 168
SUCCESSORS = {"v4": "v6e", "v5p": "v6e"}
GPU_MACHINES = {
    "l4": ("NVIDIA_L4", {n: f"g2-standard-{12 * n}" for n in (1, 2, 4, 8)}),
    "a100": ("NVIDIA_TESLA_A100", {n: f"a2-highgpu-{n}g" for n in (1, 2, 4, 8)}),
    "a100-80gb": ("NVIDIA_A100_80GB", {n: f"a2-ultragpu-{n}g" for n in (1, 2, 4, 8)}),
    "h100": ("NVIDIA_H100_80GB", {n: f"a3-highgpu-{n}g" for n in (1, 2, 4, 8)}),
    "h200": ("NVIDIA_H200_141GB", {8: "a3-ultragpu-8g"}),
    "b200": ("NVIDIA_B200", {8: "a4-highgpu-8g"}),
}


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
    chip, region = settings.hardware.chip.name, settings.vertex.region
    regions = TPU_REGIONS.get(chip, region).split()
    if region in regions:
        return ""
    return f"As of October 2026 Vertex has {chip} in {', '.join(regions)}, but not in {region}."


def check_place(settings: Settings, key: str, place: str) -> None:
    if storage.scheme(place) != "gs":
        raise InputError(f"{key}: steps on Vertex cannot reach {place}. Use a gs:// location.")


def is_offered(slice_: Accelerator) -> bool:
    if slice_.platform == "gpu":
        return slice_.chips_per_host in GPU_MACHINES[slice_.chip.name][1]
    if slice_.slices > 1 or slice_.chips > LARGEST_SLICE.get(slice_.chip.name, 0):
        return False
    return slice_.chips.bit_count() == 1


def machine_spec(slice_: Accelerator) -> dict[str, Any]:
    chip = slice_.chip.name
    if slice_.platform == "gpu":
        kind, machines = GPU_MACHINES[chip]
        count = slice_.chips_per_host
        return {"machineType": machines[count], "acceleratorType": kind, "acceleratorCount": count}
    if chip in OLD_TPUS:
        kind, cores = OLD_TPUS[chip], slice_.chips * slice_.chip.cores
        return {"machineType": "cloud-tpu", "acceleratorType": kind, "acceleratorCount": cores}
    machine = f"{TPU_MACHINES[chip]}-{slice_.chips_per_host}t"
    return {"machineType": machine, "tpuTopology": slice_.topology}


def _nearest(slice_: Accelerator) -> str:
    """Return the TPU nearest in peak speed, of the same kind where one is near enough."""
    if slice_.platform == "gpu":
        return f"{slice_.chip.name}-8"

    def distance(other: Accelerator) -> float:
        same = other.chip.name == SUCCESSORS.get(slice_.chip.name, slice_.chip.name)
        return abs(math.log2(other.peak_tflops / slice_.peak_tflops)) + (0 if same else 1)

    offered = filter(is_offered, map(hardware.accelerator, hardware.tpu_names()))
    return min(offered, key=distance).name

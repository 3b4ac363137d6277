"""Which GKE nodes an accelerator and a kind of capacity stand for."""

import math
from pathlib import PurePosixPath

from tpuflow.config.settings import Settings
from tpuflow.core import storage
from tpuflow.core.errors import InputError

GKE = "cloud.google.com"
RESOURCES = {"tpu": "google.com/tpu", "gpu": "nvidia.com/gpu"}
MAX_FLEX_START_HOURS = 168
STEP_HOURS = math.inf


def check(settings: Settings) -> None:
    slice_, launch = settings.hardware, settings.launch
    if not slice_.chip.gke_label:
        raise InputError(
            f"accelerator: GKE does not offer {slice_.name}. The nearest that it does is "
            f"{slice_.name.replace(slice_.chip.name, 'v3')}."
        )
    if slice_.slices > 1 and slice_.hosts == slice_.slices:
        raise InputError(
            f"accelerator: GKE joins only slices of several hosts, and those of {slice_.name} have "
            "one. Choose one larger slice."
        )
    if launch.capacity == "flex-start" and launch.max_hours > MAX_FLEX_START_HOURS:
        raise InputError(f"launch.max_hours: flex-start allows {MAX_FLEX_START_HOURS} at most.")


def doubt(settings: Settings) -> str:
    return ""  # only the cluster knows its node pools


def check_place(settings: Settings, key: str, place: str) -> None:
    mounts = settings.kubeflow.volumes.values()
    if storage.is_local(place) and not any(holds(mount, place) for mount in mounts):
        raise InputError(
            f"{key}: {place} is a local path that no volume holds, so the cluster cannot reach "
            "it. Use gs:// or s3://, or mount a claim there with kubeflow.volumes."
        )


def holds(mount: str, place: str) -> bool:
    return PurePosixPath(place).is_relative_to(mount)


def node_selector(settings: Settings) -> dict[str, str]:
    slice_, launch = settings.hardware, settings.launch
    kind = "tpu-v3-device" if slice_.name == "v3-8" else slice_.chip.gke_label
    if slice_.platform == "tpu":
        labels = {f"{GKE}/gke-tpu-accelerator": kind, f"{GKE}/gke-tpu-topology": slice_.topology}
    else:
        labels = {f"{GKE}/gke-accelerator": kind}
    labels |= dict.fromkeys(_capacity_labels(settings), "true")
    labels |= {f"{GKE}/reservation-name": launch.reservation, **settings.kubeflow.node_selector}
    return {key: value for key, value in labels.items() if value}


def tolerations(settings: Settings) -> list[dict[str, str]]:
    taints = [RESOURCES[settings.hardware.platform], *_capacity_labels(settings)]
    given = [found.model_dump(exclude_defaults=True) for found in settings.kubeflow.tolerations]
    return [{"key": key, "operator": "Exists"} for key in taints] + given


def _capacity_labels(settings: Settings) -> list[str]:
    flex_start = "gke-queued" if settings.kubeflow.queue else "gke-flex-start"
    name = {"spot": "gke-spot", "flex-start": flex_start}.get(settings.launch.capacity)
    return [f"{GKE}/{name}"] if name else []

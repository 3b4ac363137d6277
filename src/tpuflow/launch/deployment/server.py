"""What a deployment is on any platform: its name and owner, and how `tpuflow serve` is run."""

import json
import math
from collections.abc import Iterable, Mapping

from tpuflow.config.deploy_settings import MAX_NAME
from tpuflow.config.settings import Settings
from tpuflow.core import storage
from tpuflow.core.labels import NAME_LABEL, STORAGE_LABEL, label, model_labels
from tpuflow.runs import reuse
from tpuflow.runs.artifacts import Run
from tpuflow.runs.registry import ModelManifest, Registry

PORT, READY_ROUTE = 8080, "/v2/health/ready"
CPUS, BASE_GB, COPIES = 2, 2, 3  # weights are held as read, on the device, and while compiling
# The settings that change what a model says of a row.
_ANSWERING = {
    "data": {"id", "text", "label", "missing"},
    "predict": {"output", "top_k", "quantize", "columns"},
}


def service_name(settings: Settings) -> str:
    name = settings.name if settings.name[0].isalpha() else f"model-{settings.name}"
    return settings.deploy.name or label(name, MAX_NAME)


def owner_labels(settings: Settings) -> dict[str, str]:
    return model_labels(settings.name, settings.storage)


def ownership_fault(
    settings: Settings, what: str, labels: Mapping[str, str], key: str = "deploy.name"
) -> str:
    """Say why something that exists may not be changed, if so."""
    ours, taken = owner_labels(settings), f"{key}: {what} exists"
    if ours.items() <= labels.items():
        return ""
    if NAME_LABEL not in labels:
        return f"{taken}, and tpuflow did not make it. Choose another name."
    if labels[NAME_LABEL] != ours[NAME_LABEL]:
        return f"{taken}, and serves {labels[NAME_LABEL]}. Choose another name."
    return (
        f"{taken}, and follows another storage. Choose another name, or if the storage has "
        f"moved, give it the label {STORAGE_LABEL}={ours[STORAGE_LABEL]}."
    )


def serve_command(settings: Settings, *location: str) -> list[str]:
    command = ["python3", "-m", "tpuflow", "serve", *location, "--name", service_name(settings)]
    command += ["--host", "0.0.0.0", "--port", str(PORT)]
    for section, keys in _ANSWERING.items():
        # As a mapping, in which a value such as `null` or `[a]` stays text.
        if given := getattr(settings, section).model_dump(include=keys, exclude_defaults=True):
            command += ["--set", f"{section}={json.dumps(given, ensure_ascii=False)}"]
    return as_text(command)


def as_text(words: Iterable[str]) -> list[str]:
    """Kubernetes and Vertex both expand `$(NAME)` in a command."""
    return [word.replace("$", "$$") for word in words]


def image_for(settings: Settings, version: str) -> str:
    """A user's own classes may since have changed, so they come from the version's own run."""
    registry = Registry.of(settings)
    run_id = ModelManifest.of(registry.uri(version)).run_id
    run = reuse.find(Run, registry.layout.run(run_id, "run.json"))
    if run and run.own_code and run.occasion.platform and run.settings.deploy.to:
        return run.settings.image
    return settings.image


def resources(settings: Settings, uri: str) -> tuple[int, int]:
    """The CPUs and the gigabytes of a replica."""
    size = sum(file.size for file in storage.walk(uri))
    usual = BASE_GB + math.ceil(COPIES * size / 2**30)
    return settings.deploy.cpus or CPUS, settings.deploy.memory_gb or usual

"""Whether a run's images exist, and their digests, by which no node can run an older build."""

from collections.abc import Iterator
from typing import NamedTuple

from tpuflow.backends.doctor.findings import Finding, examine
from tpuflow.backends.image_registry import Image, NoAnswer, digest_of
from tpuflow.components.library import PLACEHOLDER_IMAGE
from tpuflow.config.settings import Settings
from tpuflow.core import progress
from tpuflow.core.errors import InputError
from tpuflow.preflight import checks

NODE_SECONDS = 10
_KEEPS_TAG = "So it keeps its tag, and a node that has an older build may run that."


class Lookup(NamedTuple):
    key: str
    reference: str  # by digest, where the registry gave one
    finding: Finding


def check_image_named(settings: Settings) -> None:
    if settings.image in ("", PLACEHOLDER_IMAGE):
        raise InputError(
            "image: is needed on a platform, and a placeholder will not do. Name one, and build "
            "it with `tpuflow image`."
        )
    for key in ("image", "gpu_image"):
        if reference := getattr(settings, key):
            Image.named(key, reference)


def check_images(settings: Settings, pipeline: str, target: str) -> Finding:
    try:
        check_image_named(settings)
        for job in checks.child_jobs(settings, pipeline):
            if not job.is_open:
                checks.check_image(job)
    except InputError as error:
        return Finding.of_refusal(error)
    order = ("failed", "warning", "not checked", "ok")
    found = (lookup.finding for lookup in _lookups(settings, pipeline, target))
    return min(found, key=lambda finding: order.index(finding.state))


def pinned(settings: Settings, pipeline: str, target: str, skip_checks: bool) -> Settings:
    """Return the settings with each image named by its digest, where that can be had."""
    lookups = list(_lookups(settings, pipeline, target))
    for key, _, finding in lookups:
        if finding.state == "failed" and not skip_checks:
            raise InputError(f"{key}: {finding.text}")
        progress.note(f"{key}: {finding.text}")
    return settings.model_copy(update={key: reference for key, reference, _ in lookups})


def pinned_image(settings: Settings) -> str:
    """The same for `image` alone, to deploy it."""
    target = "kubeflow" if settings.deploy.to == "kserve" else "vertex"
    _, reference, finding = _look_up(settings, "image", target)
    if finding.state == "failed":
        raise InputError(f"image: {finding.text}")
    progress.note(f"image: {finding.text}")
    return reference


def _lookups(settings: Settings, pipeline: str, target: str) -> Iterator[Lookup]:
    yield _look_up(settings, "image", target)
    if settings.gpu_image:
        found, jobs = _look_up(settings, "gpu_image", target), checks.child_jobs(settings, pipeline)
        # The run form may yet choose a GPU, so the image is pinned even if no job needs it now.
        is_needed = any(job.is_open or job.hardware.platform == "gpu" for job in jobs)
        if is_needed or found.finding.state == "ok":
            yield found


def _look_up(settings: Settings, key: str, target: str) -> Lookup:
    reference = getattr(settings, key)
    image = Image.named(key, reference)
    try:
        digest = digest_of(image)
    except NoAnswer as error:
        rest = "" if "@" in reference else _KEEPS_TAG
        return Lookup(key, reference, Finding("not checked", f"{reference}: {error}", rest))
    if digest:
        return Lookup(key, f"{image.name}@{digest}", Finding("ok", f"{reference} is {digest}."))
    absent = f"{image.host} has no {reference}"
    if target == "kubeflow" and _is_on_a_node(settings, reference):
        return Lookup(key, reference, Finding("warning", f"{absent}, but a node has.", _KEEPS_TAG))
    fix = "Build and push it with `tpuflow image`, or correct its name."
    return Lookup(key, reference, Finding("failed", f"{absent}.", fix))


def _is_on_a_node(settings: Settings, reference: str) -> bool:
    """As after `kind load docker-image`."""
    from tpuflow.backends.doctor.kubeflow import node_holding

    found = examine({"node": node_holding(settings, reference)}, NODE_SECONDS)
    return found["node"].state == "ok"

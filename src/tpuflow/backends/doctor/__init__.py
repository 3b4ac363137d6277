"""Looks for what would make a run fail or wait on its platform, before it is submitted."""

import functools
import importlib
import pkgutil
from collections.abc import Callable

from tpuflow.backends.contract import BACKENDS
from tpuflow.backends.doctor.findings import Checks, Finding, examine
from tpuflow.backends.doctor.storage import check_storage
from tpuflow.components.launch import platforms
from tpuflow.components.resolve import checks, offers
from tpuflow.core import progress
from tpuflow.core.errors import InputError
from tpuflow.core.service_calls import ServiceError
from tpuflow.core.settings import Settings
from tpuflow.models.catalogue import MODELS
from tpuflow.models.spec import model_config
from tpuflow.pipelines.compiler import PLACEHOLDER_IMAGE

QUICK_SECONDS, THOROUGH_SECONDS = 10, 45


def diagnose(settings: Settings, pipeline: str, target: str) -> dict[str, Finding]:
    settings = settings.for_pipeline(pipeline)
    checks.check_settings(settings, pipeline)
    check_model(settings, pipeline)
    if not target:
        why = "Name kubeflow.host or vertex.project, or give --target."
        local = {"storage": functools.partial(check_storage, settings, target)}
        return examine(local, THOROUGH_SECONDS) | {"platform": Finding("not checked", why)}
    platforms.check_target(target)
    jobs = [job for job in checks.child_jobs(settings, pipeline) if not job.is_open]

    def images() -> str:
        check_image_named(settings)
        for job in jobs:
            checks.check_image(job)
        return f"{settings.image} is named. Whether it can be pulled is not checked."

    def places() -> str:
        checks.check_places(settings, pipeline, target)
        return "They are of a kind that steps can reach."

    # Submitting finds these by itself.
    own: Checks = {
        "credentials": functools.partial(_credentials, settings, target),
        "image": functools.partial(_unless_refused, images),
        "locations": functools.partial(_unless_refused, places),
    }
    return examine({**own, **_quick_checks(settings, pipeline, target)}, THOROUGH_SECONDS)


def check_model(settings: Settings, pipeline: str) -> None:
    """Only where there is something to check, for this imports JAX."""
    model = settings.model
    if pipeline in ("train", "sweep") and model.name in MODELS and (model.size or model.options):
        model_config(model)


def before_submitting(settings: Settings, pipeline: str, target: str) -> None:
    quick = _quick_checks(settings.for_pipeline(pipeline), pipeline, target)
    findings = examine(quick, QUICK_SECONDS)
    for name, found in findings.items():
        if found.state == "warning":
            progress.note(f"Warning: {name}: {found.text}")
    if unchecked := [name for name, found in findings.items() if found.state == "not checked"]:
        progress.note(f"Not checked: {', '.join(unchecked)}. `tpuflow doctor` says why.")
    if failed := [f"{n}: {found.text}" for n, found in findings.items() if found.state == "failed"]:
        raise InputError("\n".join([*failed, "To submit all the same, add --skip-checks."]))


def check_image_named(settings: Settings) -> None:
    if settings.image in ("", PLACEHOLDER_IMAGE):
        raise InputError(
            "image: is needed on a platform, and a placeholder will not do. Name one, and build "
            "it with `tpuflow image`."
        )


def _quick_checks(settings: Settings, pipeline: str, target: str) -> Checks:
    """Each target has a module here, with `checks(settings, jobs)` and `job_checks(job)`."""
    module, jobs = (
        importlib.import_module(f"{__name__}.{target}"),
        checks.child_jobs(settings, pipeline),
    )
    found = {"storage": lambda: check_storage(settings, target), **module.checks(settings, jobs)}
    for job in jobs:
        own: Checks = {"accelerator": functools.partial(_offered, job, target)}
        if not job.is_open:
            own = {**own, **module.job_checks(job)}
        suffix = f" ({job.accelerator})" if len(jobs) > 1 else ""
        found |= {name + suffix: check for name, check in own.items()}
    return found


def _offered(job: Settings, target: str) -> Finding:
    try:
        if job.is_open:
            offers.check_any_offered(job, target)
            return Finding("not checked", "The run chooses it, so its quota and nodes are unknown.")
        platforms.platform(target).check(job)
    except InputError as error:
        return _refusal(error)
    if doubt := platforms.platform(target).doubt(job):
        return Finding("warning", doubt, "Choose one of those regions, or another accelerator.")
    return Finding("ok", f"{job.hardware.name} is offered.")


def _credentials(settings: Settings, target: str) -> Finding:
    try:
        next(pkgutil.resolve_name(BACKENDS[target])(settings).runs(), None)
    except (InputError, ServiceError) as error:
        if isinstance(error, ServiceError) and error.may_pass:
            raise
        return _refusal(error)
    return Finding("ok", "This account may list runs.")


def _unless_refused(check: Callable[[], str]) -> Finding:
    try:
        return Finding("ok", check())
    except InputError as error:
        return _refusal(error)


def _refusal(error: Exception) -> Finding:
    """An error's message gives its cause, and then its fix."""
    cause, stop, fix = str(error).partition(". ")
    return Finding("failed", cause + stop.strip(), fix)

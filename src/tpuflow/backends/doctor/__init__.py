"""Looks for what would make a run fail or wait on its platform, before it is submitted."""

import functools
import importlib
import pkgutil
from collections.abc import Callable

from tpuflow.backends.contract import BACKENDS
from tpuflow.backends.doctor.deployment import check_deployment
from tpuflow.backends.doctor.findings import Checks, Finding, examine
from tpuflow.backends.doctor.images import check_images
from tpuflow.backends.doctor.storage import check_retention, check_storage
from tpuflow.config import availability, targets
from tpuflow.config.pipeline_kinds import kind_of
from tpuflow.config.settings import Settings
from tpuflow.core import progress
from tpuflow.core.errors import InputError
from tpuflow.core.service_calls import ServiceError
from tpuflow.core.storage import is_local
from tpuflow.models.catalogue import MODELS
from tpuflow.models.spec import model_config
from tpuflow.preflight import checks

QUICK_SECONDS, THOROUGH_SECONDS = 10, 45


def diagnose(settings: Settings, pipeline: str, target: str) -> dict[str, Finding]:
    settings = settings.for_pipeline(pipeline)
    checks.check_settings(settings, pipeline)
    check_model(settings, pipeline)
    if not target:
        why = "Name kubeflow.host or vertex.project, or give --target."
        local = examine(_storage_checks(settings, target), THOROUGH_SECONDS)
        return local | {"platform": Finding("not checked", why)}
    targets.check_target(target)

    def places() -> str:
        checks.check_places(settings, pipeline, target)
        return "They are of a kind that steps can reach."

    # Submitting finds these by itself.
    of_target: Checks = {
        "credentials": functools.partial(_credentials, settings, target),
        "image": functools.partial(check_images, settings, pipeline, target),
        "locations": functools.partial(_unless_refused, places),
    }
    return examine({**of_target, **_quick_checks(settings, pipeline, target)}, THOROUGH_SECONDS)


def check_model(settings: Settings, pipeline: str) -> None:
    """Only where there is something to check, for this imports JAX."""
    model = settings.model
    if kind_of(pipeline).trains and model.name in MODELS and (model.size or model.options):
        model_config(model)


def before_submitting(settings: Settings, pipeline: str, target: str) -> None:
    quick = _quick_checks(settings.for_pipeline(pipeline), pipeline, target)
    findings = examine(quick, QUICK_SECONDS)
    for name, found in findings.items():
        if found.state == "warning":
            progress.warn(f"{name}: {found.text}")
    if unchecked := [name for name, found in findings.items() if found.state == "not checked"]:
        progress.note(f"Not checked: {', '.join(unchecked)}. `tpuflow doctor` says why.")
    if failed := [f"{n}: {found.text}" for n, found in findings.items() if found.state == "failed"]:
        raise InputError("\n".join([*failed, "To submit all the same, add --skip-checks."]))


def _quick_checks(settings: Settings, pipeline: str, target: str) -> Checks:
    """Each target has a module here, with `checks(settings, jobs)` and `job_checks(job)`."""
    module, jobs = (
        importlib.import_module(f"{__name__}.{target}"),
        checks.child_jobs(settings, pipeline),
    )
    found = {**_storage_checks(settings, target), **module.checks(settings, jobs)}
    if settings.deploy.to and kind_of(pipeline).trains:
        found["deployment"] = functools.partial(check_deployment, settings)
    # A command has no plan to tell how long it takes, so only its limit can.
    if overlong := targets.overlong(target, settings.launch.max_hours):
        found["duration"] = lambda: Finding("warning", f"launch.max_hours: {overlong}")
    for job in jobs:
        of_job: Checks = {"accelerator": functools.partial(_offered, job, target)}
        if not job.is_open:
            of_job = {**of_job, **module.job_checks(job)}
        suffix = f" ({job.accelerator})" if len(jobs) > 1 else ""
        found |= {name + suffix: check for name, check in of_job.items()}
    return found


def _storage_checks(settings: Settings, target: str) -> Checks:
    found = {"storage": functools.partial(check_storage, settings, target)}
    if is_local(settings.storage):
        return found
    return found | {"deleted files": functools.partial(check_retention, settings)}


def _offered(job: Settings, target: str) -> Finding:
    try:
        if job.is_open:
            availability.check_any_offered(job, target)
            return Finding("not checked", "The run chooses it, so its quota and nodes are unknown.")
        targets.offering(target).check(job)
    except InputError as error:
        return Finding.of_refusal(error)
    if doubt := targets.offering(target).doubt(job):
        return Finding("warning", doubt, "Choose one of those regions, or another accelerator.")
    return Finding("ok", f"{job.hardware.name} is offered.")


def _credentials(settings: Settings, target: str) -> Finding:
    try:
        next(pkgutil.resolve_name(BACKENDS[target])(settings).runs(), None)
    except (InputError, ServiceError) as error:
        if isinstance(error, ServiceError) and error.may_pass:
            raise
        return Finding.of_refusal(error)
    return Finding("ok", "This account may list runs.")


def _unless_refused(check: Callable[[], str]) -> Finding:
    try:
        return Finding("ok", check())
    except InputError as error:
        return Finding.of_refusal(error)

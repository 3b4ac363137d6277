"""The platforms that a pipeline compiles for, and what each offers. Nothing here contacts one."""

import importlib
import os
from typing import Protocol, cast

from tpuflow.config.settings import Settings
from tpuflow.core.errors import InputError, suggest
from tpuflow.core.progress import EVENTS_VARIABLE

IMAGE_VARIABLE = "TPUFLOW_IMAGE"
TARGET_VARIABLE = "TPUFLOW_TARGET"
JOB_VARIABLE = "TPUFLOW_JOB"  # the local runner's id for its run of a pipeline
REHEARSE_VARIABLE = "TPUFLOW_REHEARSE"
# For each target: the module that says what it offers, and a variable that it sets for every step.
PLATFORMS = {"kubeflow": ("gke", "KFP_POD_NAME"), "vertex": ("vertex", "CLOUD_ML_JOB_ID")}
TARGETS = tuple(PLATFORMS)


class Offering(Protocol):
    """A module that says what a platform offers."""

    STEP_HOURS: float  # after which the platform cancels a step

    def check(self, settings: Settings) -> None:
        """Refuse an accelerator, or a kind of capacity, that the platform does not offer."""

    def doubt(self, settings: Settings) -> str:
        """Say why the accelerator is probably not to be had there, or else nothing."""

    def check_place(self, settings: Settings, key: str, place: str) -> None:
        """Refuse a path or URI that steps cannot reach there."""


def offering(target: str) -> Offering:
    return cast(Offering, importlib.import_module(f"{__package__}.{PLATFORMS[target][0]}"))


def check_target(target: str) -> None:
    if target not in PLATFORMS:
        raise InputError(f"There is no target {target!r:.80}. {suggest(target, TARGETS)}")


def overlong(target: str, hours: float) -> str:
    """Say what becomes of a job that may take so long, if the platform would cut it short."""
    if not target or hours <= (limit := offering(target).STEP_HOURS):
        return ""
    return (
        f"It may take {hours:,.0f} hours, and {target.title()} cancels a step after {limit:g}, "
        "waiting included. Then submit again with the same run id, or choose a larger accelerator."
    )


def implied_target(settings: Settings) -> str:
    """Return the platform that the settings name, if they name just one."""
    named = {"kubeflow": settings.kubeflow.host, "vertex": settings.vertex.project}
    found = [target for target, address in named.items() if address]
    return found[0] if len(found) == 1 else ""


def current_target() -> str:
    """Return the platform that this step runs on, or nothing where the YAML is run locally."""
    target = os.environ.get(TARGET_VARIABLE, "")
    is_there = target in PLATFORMS and PLATFORMS[target][1] in os.environ
    return target if is_there and EVENTS_VARIABLE not in os.environ else ""

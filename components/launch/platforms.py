"""The platforms that start child jobs, and what a launcher asks of them."""

import importlib
import os
from dataclasses import dataclass
from typing import Any, Literal, Protocol, cast

from tpuflow.components.launch.job import Job
from tpuflow.components.step import TARGET_VARIABLE
from tpuflow.core.errors import InputError, suggest
from tpuflow.core.failure import Explanation
from tpuflow.core.progress import EVENTS_VARIABLE
from tpuflow.core.settings import Settings

# For each target: its package here, and a variable that the platform sets for every step.
PLATFORMS = {
    "kubeflow": ("kubernetes", "KFP_POD_NAME"),
    "vertex": ("vertex", "CLOUD_ML_JOB_ID"),
}
TARGETS = tuple(PLATFORMS)
# A step's log says these of its child job, and `Client` reads them there.
WAITING, RUNNING = "Waiting: ", "The workers are running"


@dataclass(frozen=True)
class Sighting:
    """`lost` is an end that another try may avoid, such as preemption; `failed` is not.

    `stockout` is the end of a job that never started, on a platform that has no queue for it.
    """

    phase: Literal["waiting", "running", "succeeded", "stockout", "lost", "failed"]
    detail: str = ""
    work: str = ""  # the `Job.work` and `Run.execution` that it was created for
    execution: str = ""
    preempted: bool = False

    @property
    def active(self) -> bool:
        return self.phase in ("waiting", "running")


class Child(Protocol):
    """The one child job of a run's step."""

    CANCEL_ON_SIGTERM: bool

    def look(self) -> Sighting | None: ...

    def renew(self) -> None:
        """Called while the launcher lives, for a job that would otherwise expire."""

    def create(self) -> None: ...

    def remove(self) -> None:
        """Free the chips, and return once the job holds none."""


class Platform(Protocol):
    """A package with these functions. Only `child` and `cancel_children` contact anything."""

    STEP_HOURS: float  # after which the platform cancels a step

    def check(self, settings: Settings) -> None:
        """Refuse an accelerator, or a kind of capacity, that the platform does not offer."""

    def doubt(self, settings: Settings) -> str:
        """Say why the accelerator is probably not to be had there, or else nothing."""

    def check_place(self, settings: Settings, key: str, place: str) -> None:
        """Refuse a path or URI that steps cannot reach there."""

    def describe(self, job: Job) -> dict[str, Any]: ...

    def child(self, job: Job) -> Child: ...

    def cancel_children(self, settings: Settings, run_id: str) -> int: ...

    def record_failure(self, explanation: Explanation) -> None:
        """From within a step, leave it where the platform's API will show it."""


def check_target(target: str) -> None:
    if target not in PLATFORMS:
        raise InputError(f"There is no target {target!r:.80}. {suggest(target, TARGETS)}")


def platform(target: str) -> Platform:
    return cast(Platform, importlib.import_module(f"{__package__}.{PLATFORMS[target][0]}"))


def overlong(target: str, hours: float) -> str:
    """Say what becomes of a job that may take so long, if the platform would cut it short."""
    if not target or hours <= (limit := platform(target).STEP_HOURS):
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

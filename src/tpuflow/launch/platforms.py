"""The platforms that start child jobs, and what a launcher asks of them."""

import importlib
from dataclasses import dataclass
from typing import Any, Literal, Protocol, cast

from tpuflow.config.settings import Settings
from tpuflow.core.failure import Explanation
from tpuflow.runs.job import Job

PACKAGES = {"kubeflow": "kubernetes", "vertex": "vertex"}
# A step's log says these of its child job, and `Client` reads them there.
WAITING, RUNNING = "Waiting: ", "The workers are running"


@dataclass(frozen=True)
class JobStatus:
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

    def look(self) -> JobStatus | None: ...

    def renew(self) -> None:
        """Called while the launcher lives, for a job that would otherwise expire."""

    def create(self) -> None: ...

    def remove(self) -> None:
        """Free the chips, and return once the job holds none."""


class Platform(Protocol):
    """A package with these functions. Only `child` and `cancel_children` contact anything."""

    def describe(self, job: Job) -> dict[str, Any]: ...

    def child(self, job: Job) -> Child: ...

    def cancel_children(self, settings: Settings, run_id: str) -> int: ...

    def record_failure(self, explanation: Explanation) -> None:
        """From within a step, leave it where the platform's API will show it."""


def platform(target: str) -> Platform:
    return cast(Platform, importlib.import_module(f"{__package__}.{PACKAGES[target]}"))

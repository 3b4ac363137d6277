"""What a platform that takes compiled pipelines must offer."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from tpuflow.backends.cron import Cron
from tpuflow.components.library import TASK_NAMES
from tpuflow.core.failure import Explanation
from tpuflow.core.manifests import fingerprint

BACKENDS = {
    "kubeflow": "tpuflow.backends.kubeflow:Kubeflow",
    "vertex": "tpuflow.backends.vertex:Vertex",
}
RECENT_RUNS = 500  # how far back to look for what a platform cannot filter by
State = Literal["pending", "running", "cancelling", "succeeded", "failed", "cancelled"]


@dataclass(frozen=True)
class Compiled:
    name: str
    yaml: str
    parameters: dict[str, Any]

    @property
    def version(self) -> str:
        return f"{self.name}-{hashlib.sha256(self.yaml.encode()).hexdigest()[:12]}"

    def revision(self, cron: Cron) -> str:
        return fingerprint(self.version, str(cron), str(cron.zone))[:12]


@dataclass(frozen=True)
class Upload:
    name: str
    version: str
    link: str


@dataclass(frozen=True)
class RemoteRun:
    id: str  # the platform's own
    run_id: str  # tpuflow's, which names the run in storage and resumes it
    state: State
    created: str
    link: str
    steps: dict[str, str]
    error: str  # which step failed, and why
    storage: str = ""
    advice: str = ""  # what to do about a run that has failed or was cancelled
    waiting_for: str = ""

    @property
    def going(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def ended(self) -> bool:
        return self.state in ("succeeded", "failed", "cancelled")


def failed_as(run: RemoteRun, why: Explanation) -> RemoteRun:
    which = f"The step {why.step} failed.\n" if why.step else ""
    advice = resuming(run) if why.may_pass else why.advice
    return replace(run, error=which + why.cause, advice=advice)


def resuming(run: RemoteRun) -> str:
    return f"Submit again, with the same settings and --run-id {run.run_id}"


def steps_of(tasks: Iterable[tuple[str, State]]) -> dict[str, str]:
    """In order, without the platform's own tasks. A loop's step has its most telling state."""
    rank = ("failed", "cancelling", "running", "cancelled", "pending", "succeeded")
    states = dict(sorted(tasks, key=lambda task: -rank.index(task[1])))
    return {name: states[name] for name in TASK_NAMES.values() if name in states}


@dataclass(frozen=True)
class Schedule:
    id: str
    name: str
    cron: str
    timezone: str
    paused: bool
    link: str
    revision: str  # the same for the same pipeline and times
    storage: str = ""


class Backend(Protocol):
    """Built from `Settings`. It contacts the platform only when it must."""

    def run_request(self, pipeline: Compiled, run_id: str) -> dict[str, Any]: ...

    def schedule_request(self, pipeline: Compiled, cron: Cron) -> dict[str, Any]: ...

    def upload(self, pipeline: Compiled) -> Upload: ...

    def submit(self, pipeline: Compiled, run_id: str) -> RemoteRun: ...

    def runs(self, run_id: str = "") -> Iterator[RemoteRun]:
        """Yield this model's runs, or those that have one run id, newest first."""

    def run(self, platform_id: str) -> RemoteRun | None: ...

    def explained(self, run: RemoteRun) -> RemoteRun:
        """Add why a failed run failed, or what a run that is going waits for."""

    def log(self, run: RemoteRun) -> str:
        """What its steps have printed."""

    def cancel(self, platform_id: str) -> None: ...

    def create_schedule(self, pipeline: Compiled, cron: Cron, paused: bool) -> Schedule: ...

    def schedules(self, name: str) -> list[Schedule]: ...

    def set_paused(self, schedule_id: str, paused: bool) -> None: ...

    def check_removable(self, schedule_id: str) -> None:
        """Refuse if deleting the schedule now would end a run."""

    def delete_schedule(self, schedule_id: str) -> None: ...

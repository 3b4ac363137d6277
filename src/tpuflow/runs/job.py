"""What a launcher asks of its workers, and how they answer."""

import dataclasses
import os
from typing import Any

from pydantic import Field

import tpuflow
from tpuflow.core import storage
from tpuflow.core.errors import Interrupted, StartAgain
from tpuflow.core.failure import Failure
from tpuflow.core.labels import JOB_LABEL, child_labels, label
from tpuflow.core.manifests import Manifest, fingerprint
from tpuflow.runs.artifacts import Contest, Run
from tpuflow.runs.registry import Model

WORKER_MODULE = "tpuflow.launch.worker"
CHILD_FLAG = "--child"  # the worker outlives its launcher, and reports through storage
PROGRESS_FILE = "pulse.json"
COMMAND = "command"  # the kind of job that runs the user's own program
OUTPUT_FOLDER = "output"  # in the run's, for that program
ATTEMPT_FOLDER = "attempt"  # in the job's, for what its hosts tell each other
RESTARTED_FILE = "restarted"  # in that, once the platform has restarted one of them
JOIN_SECONDS = 1800  # nodes of one slice can come up minutes apart
COORDINATOR_PORT = 8482
JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
JOIN_SECONDS_VARIABLE = "TPUFLOW_JOIN_SECONDS"


def is_fault(exit_status: int) -> bool:
    """Whether a worker ended by itself, and not by a signal or because it was told to."""
    return 0 < exit_status <= 128 and exit_status not in (
        Interrupted.exit_status,
        StartAgain.exit_status,
    )


def join_seconds() -> int:
    """How long a host waits for the others."""
    return int(os.environ.get(JOIN_SECONDS_VARIABLE, JOIN_SECONDS))


class Job(Manifest):
    FORMAT = "job"

    kind: str
    run: Run
    dataset: str
    split: str = "test"
    model: Model | None = None
    to_predict: str = ""
    scores_start: bool = False
    contest: Contest | None = None
    version: str = Field(default_factory=lambda: tpuflow.__version__)  # which workers must have

    @property
    def child_name(self) -> str:
        """The same for every launcher of this step, and short enough for a JobSet's pod names."""
        unique = fingerprint(self.run.settings.storage, self.run.run_id)[:8]
        readable = label(self.run.run_id)[:24].strip("-")
        return f"tf-{readable}-{unique}-{self.kind}"

    @property
    def labels(self) -> dict[str, str]:
        settings = self.run.settings
        shared = child_labels(settings.name, settings.storage, self.run.run_id)
        return shared | {JOB_LABEL: self.child_name}

    @property
    def child_command(self) -> list[str]:
        return ["python3", "-m", WORKER_MODULE, self.uri("job.json"), CHILD_FLAG]

    @property
    def work(self) -> str:
        """The same for two jobs if either can stand in for the other."""
        passing: Any = {"run": {"execution", "snapshots", "plan", "unplanned"}}
        passing |= {"contest": True} if self.kind == "train" else {}
        return fingerprint(self.model_dump(exclude=passing))[:16]

    def on_its_accelerator(self) -> "Job":
        run = self.run.model_copy(update={"settings": self.run.settings.for_job(self.kind)})
        return self.model_copy(update={"run": run})

    def uri(self, *path: str) -> str:
        return self.run.uri("jobs", self.kind, *path)

    def remove(self, *paths: str) -> None:
        # A job exists only within a run that the resolve step has claimed.
        folder = dataclasses.replace(self.run.folder, is_proven=True)
        folder.remove(*(f"jobs/{self.kind}/{path}" for path in paths))

    def store(self) -> str:
        """Write the job down for new workers, and return the URI to give them."""
        self.remove("failures", PROGRESS_FILE, ATTEMPT_FOLDER)
        self.write(self.uri("job.json"))
        return self.uri("job.json")

    def first_failure(self) -> Failure | None:
        """The first is the cause; the other hosts then fail for want of that one."""
        names = [name for name in storage.children(self.uri("failures")) if name[0].isdigit()]
        return Failure.read(self.uri("failures", names[0])) if names else None

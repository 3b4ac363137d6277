"""Child jobs on Vertex AI: a CustomJob."""

import json
from pathlib import Path

from tpuflow.config.settings import Settings
from tpuflow.core.failure import Explanation
from tpuflow.launch.platforms import Child
from tpuflow.launch.vertex.manifests import custom_job as describe
from tpuflow.runs.job import Job

__all__ = ["cancel_children", "child", "describe"]


def child(job: Job) -> Child:
    from tpuflow.launch.vertex.child_job import ChildJob

    return ChildJob(job)


def cancel_children(settings: Settings, run_id: str) -> int:
    from tpuflow.launch.vertex.child_job import cancel_run

    return cancel_run(settings, run_id)


def record_failure(explanation: Explanation) -> None:
    """Vertex shows this file as the task's error. Google's own components write it too."""
    from kfp.dsl.types import artifact_types

    if folder := getattr(artifact_types, "CONTAINER_TASK_ROOT", None):
        Path(folder).mkdir(parents=True, exist_ok=True)
        error = {"errorMessage": explanation.brief(4000)}
        Path(folder, "executor_error.json").write_text(json.dumps(error))

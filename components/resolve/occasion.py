"""Finds who started a run, and for what time."""

import contextlib
import datetime
from collections.abc import Mapping
from typing import Any

from tpuflow.config.targets import current_target
from tpuflow.core import identity
from tpuflow.runs.artifacts import Occasion

_SCHEDULED = "scheduledworkflows.kubeflow.org"


def schedule_of(workflow: Mapping[str, Any]) -> str:
    return (
        workflow.get("metadata", {})
        .get("labels", {})
        .get(f"{_SCHEDULED}/scheduledWorkflowName", "")
    )


def occasion_of(job_id: str, scheduled_time: str, workflow: Mapping[str, Any]) -> Occasion:
    """Vertex gives `scheduled_time`. Every version of Kubeflow labels a scheduled workflow."""
    metadata, target = workflow.get("metadata", {}), current_target()
    epoch = metadata.get("labels", {}).get(f"{_SCHEDULED}/workflowEpoch", "")
    moment = datetime.datetime.now(datetime.UTC)
    for text in (metadata.get("creationTimestamp", ""), scheduled_time):
        with contextlib.suppress(ValueError):
            moment = datetime.datetime.fromisoformat(text)
            moment = moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)
    if epoch.isdigit() and int(epoch):
        moment = datetime.datetime.fromtimestamp(int(epoch), datetime.UTC)
    # Neither platform tells a step who pressed the button. Its own record of the run does.
    by = f"the run {job_id} on {target.title()}" if target else identity.user()
    by += f", of the schedule {schedule}" if (schedule := schedule_of(workflow)) else ""
    return Occasion(job_id=job_id, platform=target, by=by, time=moment.isoformat())

"""The body of a CustomJob, as the REST API spells it."""

from typing import Any

from tpuflow.config.platform_settings import VertexSettings
from tpuflow.config.vertex import machine_spec
from tpuflow.runs.job import Job

WORK_LABEL, EXECUTION_LABEL = "tpuflow-work", "tpuflow-execution"
STRATEGIES = {"on-demand": "STANDARD", "spot": "SPOT", "flex-start": "FLEX_START"}


def custom_job(job: Job) -> dict[str, Any]:
    settings = job.run.settings
    slice_, launch, vertex = settings.hardware, settings.launch, settings.vertex
    machine = machine_spec(slice_)
    if launch.reservation:
        machine["reservationAffinity"] = {
            "reservationAffinityType": "SPECIFIC_RESERVATION",
            "key": "compute.googleapis.com/reservation-name",
            "values": [launch.reservation],
        }
    container = {"imageUri": settings.worker_image, "command": job.child_command}
    # A TPU slice is one replica, however many hosts it has. Of GPU hosts, the first stands alone.
    counts = [1, slice_.hosts - 1] if slice_.platform == "gpu" and slice_.hosts > 1 else [1]
    scheduling = {
        "timeout": f"{max(1, round(launch.max_hours * 3600))}s",
        "strategy": STRATEGIES[launch.capacity],
        "disableRetries": True,  # the launcher restarts, because it can tell a fault from a loss
    }
    if launch.capacity == "flex-start":
        scheduling["maxWaitDuration"] = f"{max(1, round(launch.wait_hours * 3600))}s"
    pools = [
        {"machineSpec": machine, "replicaCount": n, "containerSpec": container} for n in counts
    ]
    labels = {WORK_LABEL: job.work, EXECUTION_LABEL: job.run.execution}
    return {
        "displayName": job.child_name,
        "labels": vertex.labels | job.labels | labels,
        "jobSpec": {"workerPoolSpecs": pools, "scheduling": scheduling, **identity(vertex)},
        **encryption(vertex),
    }


def identity(vertex: VertexSettings) -> dict[str, str]:
    fields = {"serviceAccount": vertex.service_account, "network": vertex.network}
    return {name: value for name, value in fields.items() if value}


def encryption(vertex: VertexSettings) -> dict[str, Any]:
    key = vertex.encryption_key
    return {"encryptionSpec": {"kmsKeyName": key}} if key else {}

"""Child jobs on Kubernetes: a JobSet, or an Indexed Job where JobSet is not installed."""

from typing import Any

from tpuflow.config.settings import Settings
from tpuflow.core.failure import Explanation
from tpuflow.core.labels import child_labels
from tpuflow.launch.kubernetes import manifests
from tpuflow.launch.platforms import Child
from tpuflow.runs.job import Job

TERMINATION_LOG = "/dev/termination-log"
TERMINATION_BYTES = 3000  # the kubelet shares 12 KiB among a pod's containers


def describe(job: Job) -> dict[str, Any]:
    return manifests.job_set(job, manifests.Identity(job.run.settings.kubeflow.service_account))


def child(job: Job) -> Child:
    from tpuflow.launch.kubernetes.child_job import ChildJob

    return ChildJob(job)


def cancel_children(settings: Settings, run_id: str) -> int:
    from tpuflow.launch.kubernetes.cluster import Cluster

    labels = child_labels(settings.name, settings.storage, run_id)
    return Cluster(settings.kubeflow.namespace).delete_labelled(labels)


def record_failure(explanation: Explanation) -> None:
    """Argo copies a container's termination message into the run's record."""
    with open(TERMINATION_LOG, "r+", encoding="utf-8") as file:  # which only a kubelet makes
        file.write(explanation.brief(TERMINATION_BYTES))
        file.truncate()

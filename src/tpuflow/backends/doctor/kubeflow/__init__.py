"""The checks of a Kubeflow cluster, made through kubectl's context."""

from collections.abc import Callable, Sequence

from tpuflow.backends.doctor.findings import Checks, Finding
from tpuflow.backends.doctor.kubeflow import steps, workers
from tpuflow.backends.doctor.kubeflow.view import looking
from tpuflow.config import locations
from tpuflow.config.settings import Settings
from tpuflow.core import storage


def checks(settings: Settings, jobs: Sequence[Settings]) -> Checks:
    kubeflow = settings.kubeflow
    found: dict[str, Callable[[], Finding]] = {
        "retries": looking(settings, steps.retries),
        "Pod Security": looking(settings, steps.pod_security),
    }
    if kubeflow.service_account:
        found["service account"] = looking(settings, steps.rights)
    if kubeflow.volumes or kubeflow.secrets or kubeflow.secret_files or kubeflow.image_pull_secrets:
        found["volumes and secrets"] = looking(settings, steps.mounts, kubeflow)
    if "gs" in map(storage.scheme, locations.places(settings).values()):
        found["Workload Identity"] = looking(settings, steps.identity, settings)
    keys = {key for names in kubeflow.secrets.values() for key in names}
    uses_s3 = "s3" in map(storage.scheme, locations.places(settings).values())
    if uses_s3 and not any(key.startswith("AWS_") for key in keys):
        why = "The steps are given none, which is right only if their account has an AWS role."
        fix = "Else name a secret with the AWS_ variables in kubeflow.secrets."
        found["S3 credentials"] = lambda: Finding("warning", why, fix)
    if jobs:
        joins = any(not job.is_open and job.hardware.slices > 1 for job in jobs)
        found["RBAC"] = looking(settings, workers.rights, joins)
        found["JobSet"] = looking(settings, workers.job_sets, joins)
    if jobs and kubeflow.queue:
        found["queue"] = looking(settings, workers.queue, kubeflow.queue)
    return found


def job_checks(job: Settings) -> Checks:
    return {
        "nodes": looking(job, workers.nodes_for, job),
        "quota": looking(job, workers.quota, job),
    }


def node_holding(settings: Settings, image: str) -> Callable[[], Finding]:
    return looking(settings, steps.loaded_image, image)

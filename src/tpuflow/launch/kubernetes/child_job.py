"""Creates, watches and removes one step's child job."""

import dataclasses
import functools
import os
import time

from tpuflow.core import progress
from tpuflow.core.errors import InputError
from tpuflow.core.labels import JOB_LABEL
from tpuflow.launch.kubernetes import manifests
from tpuflow.launch.kubernetes.cluster import Cluster, Object
from tpuflow.launch.kubernetes.diagnosis import diagnose, seconds_since
from tpuflow.launch.platforms import JobStatus
from tpuflow.runs.job import Job


class ChildJob:
    CANCEL_ON_SIGTERM = False  # it may be an eviction, after which a retried step adopts the job

    def __init__(self, job: Job) -> None:
        self._job, self._name = job, job.child_name
        self._cluster = Cluster(job.run.settings.kubeflow.namespace)
        self._kinds = ("jobsets", "jobs") if self._cluster.has_job_sets else ("jobs",)
        self._has_service = False

    def look(self) -> JobStatus | None:
        pods = self._pods()  # first, so that a job that is deleted meanwhile is seen as gone
        found = next(filter(None, (self._cluster.get(k, self._name) for k in self._kinds)), None)
        if not found or "deletionTimestamp" in found["metadata"]:
            return None
        self._ensure_service(found)
        notes = found["metadata"].get("annotations", {})
        hosts = self._job.run.settings.hardware.hosts
        seen = diagnose(found, pods, hosts)
        if seen.phase == "waiting" and len(pods) < hosts and not found["spec"].get("suspend"):
            seen = self._admission() or seen
        return dataclasses.replace(
            seen,
            work=notes.get(manifests.WORK_NOTE, ""),
            execution=notes.get(manifests.EXECUTION_NOTE, ""),
        )

    def renew(self) -> None:
        lease = manifests.lease_seconds(self._job)
        for job in self._cluster.jobs(f"{JOB_LABEL}={self._name}"):
            if (started := job["status"].get("startTime")) and not job["spec"].get("suspend"):
                wanted = round(seconds_since(started)) + lease
                if wanted - job["spec"]["activeDeadlineSeconds"] > lease / 10:
                    self._cluster.set_deadline(job["metadata"]["name"], wanted)

    def create(self) -> None:
        slice_ = self._job.run.settings.hardware
        if slice_.slices > 1 and not self._cluster.has_job_sets:
            raise InputError(
                f"accelerator: {slice_.name} needs JobSet, which the cluster lacks or this "
                "account may not use. Install it and apply deploy/rbac.yaml, or use one slice."
            )
        if (refused := self._admission()) and not refused.active:
            raise InputError(refused.detail)
        build = manifests.job_set if self._cluster.has_job_sets else manifests.indexed_job
        created = self._cluster.create(self._kinds[0], build(self._job, self._identity))
        self._has_service = False
        self._ensure_service(created)

    def remove(self) -> None:
        for kind in self._kinds:
            self._cluster.delete(kind, self._name)
        # Old workers may be saving, and the next job's must start from what they save.
        deadline = time.monotonic() + manifests.GRACE_SECONDS + 60
        while self._pods() or self._cluster.service(self._name):
            if time.monotonic() > deadline:
                progress.note("Some pods of the removed job linger, perhaps on a node that is gone")
                return
            time.sleep(1)

    def _admission(self) -> JobStatus | None:
        """What becomes of the job if the cluster does not admit its pods."""
        objection = self._cluster.objection_to(manifests.trial_pod(self._job, self._identity))
        if "exceeded quota" in objection:  # until other pods end
            return JobStatus("waiting", objection)
        refusal = f"The cluster refuses the workers' pods. {objection}"
        return JobStatus("failed", refusal) if objection else None

    def _pods(self) -> list[Object]:
        return self._cluster.pods(f"{JOB_LABEL}={self._name}")

    def _ensure_service(self, found: Object) -> None:
        """Also on adopting, in case the last launcher died between the job and its service."""
        if found["kind"] == "Job" and not self._has_service:
            self._cluster.create_service(
                manifests.headless_service(self._job, found["metadata"]["uid"])
            )
            self._has_service = True

    @functools.cached_property
    def _identity(self) -> manifests.Identity:
        """The step's own account and user, so that workers can reach what it can."""
        account = self._job.run.settings.kubeflow.service_account
        if not account and (pod := self._cluster.own_pod()):
            account = pod["spec"].get("serviceAccountName", "")
        if not os.getuid():
            return manifests.Identity(account)
        return manifests.Identity(account, os.getuid(), os.getgid())

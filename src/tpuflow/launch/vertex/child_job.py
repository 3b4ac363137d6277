"""Creates, watches and cancels one step's CustomJob."""

import dataclasses
import re
import time
from typing import Any

from tpuflow.config.settings import Settings
from tpuflow.core import progress
from tpuflow.core.labels import JOB_LABEL, child_labels
from tpuflow.core.service_calls import ServiceError
from tpuflow.launch.platforms import JobStatus
from tpuflow.launch.vertex import manifests
from tpuflow.launch.vertex.connection import API, Connection, label_filter, message
from tpuflow.runs.job import Job, is_fault

CANCEL_SECONDS = 600
ERROR_SECONDS = 120  # Vertex sets a failed job's error about a minute after its end
_ENDED = ("SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED")
_EXIT = re.compile(r"non-zero status of (\d+)")
_STOCKOUT = re.compile(r"resources are insufficient|insufficient resources", re.I)
_PASSING = re.compile(r"stockout|preempt|insufficient|unavailable|internal error|maintenance", re.I)
_PASSING_CODES = (10, 13, 14)  # ABORTED, INTERNAL and UNAVAILABLE


class ChildJob:
    """Vertex names jobs itself and keeps ended ones, so the newest with our label counts."""

    CANCEL_ON_SIGTERM = True  # which is how Vertex tells a step that its run is cancelled

    def __init__(self, job: Job) -> None:
        self._job, self._jobs = job, Connection(job.run.settings.vertex, "Job")
        self._name = ""
        self._seen_failed: dict[str, float] = {}

    def look(self) -> JobStatus | None:
        if self._name:
            found = API.find(lambda: self._jobs.send("get_custom_job", name=self._name))
        else:
            found = max(self._all(), key=lambda other: other.create_time, default=None)
            # A launcher cancelled that one on its way out, and so it is free to start again.
            if found and _state(found).startswith("CANCEL"):
                return None
        if not found:
            return None
        self._name = found.name
        awaited = JobStatus("waiting", "the job has failed, and Vertex has yet to say why")
        return dataclasses.replace(
            awaited if self._error_is_due(found) else _diagnose(found),
            work=found.labels.get(manifests.WORK_LABEL, ""),
            execution=found.labels.get(manifests.EXECUTION_LABEL, ""),
        )

    def renew(self) -> None:
        """Nothing to do: the step is told when its run is cancelled."""

    def create(self) -> None:
        body = message("CustomJob", manifests.custom_job(self._job))
        earlier = {found.name for found in self._all()}
        self._name = API.create(
            lambda: self._jobs.send("create_custom_job", parent=self._jobs.parent, custom_job=body),
            lambda: next((found for found in self._all() if found.name not in earlier), None),
        ).name

    def remove(self) -> None:
        _cancel(self._jobs, self._all())
        deadline = time.monotonic() + CANCEL_SECONDS
        while any(_state(found) not in _ENDED for found in self._all()):
            if time.monotonic() > deadline:
                progress.note("Vertex is slow to cancel the job")
                return
            time.sleep(2)

    def _error_is_due(self, found: Any) -> bool:
        if _state(found) != "FAILED" or found.error.message:
            return False
        seen = self._seen_failed.setdefault(found.name, time.time())
        ended = min(seen, found.end_time.timestamp()) if found.end_time else seen
        return time.time() - ended < ERROR_SECONDS

    def _all(self) -> list[Any]:
        wanted = label_filter({JOB_LABEL: self._job.child_name})
        return list(self._jobs.list("custom_jobs", filter=wanted))


def cancel_run(settings: Settings, run_id: str) -> int:
    jobs = Connection(settings.vertex, "Job")
    return _cancel(jobs, _of_run(jobs, settings, run_id))


def awaited_by(settings: Settings, run_id: str) -> str:
    """Say what the newest job of a run waits for, if it waits."""
    found = _of_run(Connection(settings.vertex, "Job"), settings, run_id)
    seen = _diagnose(max(found, key=lambda job: job.create_time)) if found else None
    return seen.detail if seen and seen.phase in ("waiting", "stockout") else ""


def _of_run(jobs: Connection, settings: Settings, run_id: str) -> list[Any]:
    wanted = label_filter(child_labels(settings.name, settings.storage, run_id))
    return list(jobs.list("custom_jobs", filter=wanted))


def _cancel(jobs: Connection, found: list[Any]) -> int:
    active = [job for job in found if _state(job) not in (*_ENDED, "CANCELLING")]
    for job in active:
        try:
            jobs.call("cancel_custom_job", name=job.name)
        except ServiceError as error:
            if error.status not in (400, 404):  # it ended meanwhile
                raise
    return len(active)


def _state(found: Any) -> str:
    return found.state.name.removeprefix("JOB_STATE_")


def _diagnose(found: Any) -> JobStatus:
    state, text = _state(found), found.error.message
    if state in ("RUNNING", "UPDATING"):
        return JobStatus("running")
    if state == "SUCCEEDED":
        return JobStatus("succeeded")
    if state.startswith("CANCEL"):
        return JobStatus("failed", text or "It was cancelled, or ran past launch.max_hours.")
    if state not in _ENDED:
        why = "quota" if state == "QUEUED" else "machines"
        return JobStatus(
            "waiting", text or f"Vertex has the job {state.lower()}, for want of {why}"
        )
    # Only a lack of quota queues a job. A spot job that has started says STOCKOUT when preempted.
    if _STOCKOUT.search(text) or ("stockout" in text.lower() and not found.start_time):
        return JobStatus("stockout", text)
    if not text and state == "FAILED":  # a worker that meets a fault leaves a record of it
        return JobStatus("lost", "It failed, and Vertex did not say why.")
    if exited := _EXIT.search(text):
        lost = not is_fault(int(exited[1])) and "memory" not in text
    else:
        lost = bool(_PASSING.search(text)) or found.error.code in _PASSING_CODES
    return JobStatus("lost" if lost else "failed", text or state.lower())

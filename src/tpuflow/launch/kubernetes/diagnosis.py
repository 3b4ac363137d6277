"""Reads a job and its pods: what it waits for, or why it ended."""

import datetime
import time
from typing import Any

from tpuflow.launch.kubernetes.manifests import CONTAINER, QUEUE_LABEL
from tpuflow.launch.platforms import JobStatus
from tpuflow.runs.job import is_fault

Object = dict[str, Any]
# These seldom mend themselves, and the pod holds its chips meanwhile.
STUCK_REASONS = ("ImagePullBackOff", "CreateContainerConfigError", "CreateContainerError")
STUCK_SECONDS, CREATING_SECONDS = 600, 1800


def diagnose(job: Object, pods: list[Object], hosts: int) -> JobStatus:
    conditions = _conditions(job, "True")
    if conditions.keys() & {"Complete", "Completed"}:
        return JobStatus("succeeded")
    if job["spec"].get("suspend"):
        queue = job["metadata"]["labels"].get(QUEUE_LABEL)
        why = f"the Kueue queue {queue} has not admitted the job; see `kubectl get workloads`"
        return JobStatus("waiting", why if queue else "the job is suspended")
    if disruption := next(filter(None, map(_disruption, pods)), None):
        if "low on resource" in disruption:
            return JobStatus("failed", disruption)
        return JobStatus("lost", disruption, preempted=True)
    if fault := next(filter(None, map(_fault, pods)), None):
        return JobStatus("failed", fault)
    if ended := conditions.get("Failed") or conditions.get("FailureTarget"):
        return JobStatus("lost", next(filter(None, map(_loss, pods)), ended.get("message", "")))
    started = [pod for pod in pods if pod["status"].get("phase") != "Pending"]
    if len(started) >= hosts:
        return JobStatus("running")
    otherwise = "the pods are starting"
    if len(pods) < hosts:
        otherwise = "pods are yet to be created; if that lasts, `kubectl describe job` says why"
    why = next(filter(None, map(_delay, pods)), otherwise)
    return JobStatus("waiting", f"{len(started)} of {hosts} hosts have started: {why}")


def _conditions(found: Object, status: str) -> dict[str, Object]:
    listed = found.get("status", {}).get("conditions") or ()
    return {condition["type"]: condition for condition in listed if condition["status"] == status}


def _state(pod: Object, name: str) -> Object:
    statuses = pod["status"].get("containerStatuses", ())
    return next((s["state"].get(name, {}) for s in statuses if s["name"] == CONTAINER), {})


def _fault(pod: Object) -> str:
    name, ended, waiting = (
        pod["metadata"]["name"],
        _state(pod, "terminated"),
        _state(pod, "waiting"),
    )
    if "deletionTimestamp" in pod["metadata"]:
        return ""
    if pod["status"].get("reason") == "DeadlineExceeded":
        return "It ran for longer than launch.max_hours."
    if ended.get("reason") == "OOMKilled":
        return f"{name} ran out of host memory."
    if is_fault(ended.get("exitCode", 0)):
        return f"{name} exited with {ended['exitCode']}:\n{ended.get('message', '')}".strip()
    reason = waiting.get("reason")
    if reason == "InvalidImageName" or (reason in STUCK_REASONS and _age(pod) > STUCK_SECONDS):
        return f"{name} cannot start: {reason}: {waiting.get('message', '')}"
    if reason == "ContainerCreating" and _age(pod) > CREATING_SECONDS:
        return (
            f"{name} has a node but does not start; see `kubectl describe pod`. Often a volume "
            "cannot be mounted: the step holds it too, so a claim must be ReadWriteMany."
        )
    return ""


def _disruption(pod: Object) -> str:
    found = _conditions(pod, "True").get("DisruptionTarget")
    why = found and (found.get("message") or found.get("reason"))
    return f"{pod['metadata']['name']}: {why}" if found else ""


def _loss(pod: Object) -> str:
    name, ended = pod["metadata"]["name"], _state(pod, "terminated")
    if ended.get("exitCode"):
        return f"{name} exited with {ended['exitCode']}. {ended.get('message', '')}".strip()
    return ""


def _delay(pod: Object) -> str:
    cause = _conditions(pod, "False").get("PodScheduled") or _state(pod, "waiting")
    return cause.get("message") or cause.get("reason", "")


def _age(pod: Object) -> float:
    """Seconds since the pod reached its node."""
    return seconds_since(pod["status"].get("startTime") or pod["metadata"]["creationTimestamp"])


def seconds_since(timestamp: str) -> float:
    return time.time() - datetime.datetime.fromisoformat(timestamp).timestamp()

"""The Kubernetes objects of a child job.

Nothing in them restarts a worker. Only the launcher can tell a fault, which must end the run, from
the errors that a preempted host causes in its peers.
"""

from typing import Any, NamedTuple

from tpuflow.config import gke
from tpuflow.config.settings import Settings
from tpuflow.core.labels import JOB_LABEL
from tpuflow.launch import peers
from tpuflow.runs.job import COORDINATOR_PORT, Job

Manifest = dict[str, Any]
WORK_NOTE, EXECUTION_NOTE = "tpuflow/work", "tpuflow/execution"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
CONTAINER = "worker"
GRACE_SECONDS = 300
KEEP_ENDED_SECONDS = 24 * 3600  # for a retried step to learn how its job ended
IMAGE_USER = 1000
_REPLICATED_JOB = "w"
_NODE_POOL = f"{gke.GKE}/gke-nodepool"


class Identity(NamedTuple):
    """Who the workers are, to the cluster and to the files on its volumes."""

    account: str
    user: int = IMAGE_USER
    group: int = IMAGE_USER


def job_set(job: Job, identity: Identity) -> Manifest:
    slice_, name = job.run.settings.hardware, job.child_name
    metadata = _metadata(job)
    if _slices_are_pools(job):
        metadata["annotations"]["alpha.jobset.sigs.k8s.io/exclusive-topology"] = _NODE_POOL
    pod = _pod(job, identity, f"{name}-{_REPLICATED_JOB}-0-0.{name}")
    pod["spec"]["containers"][0]["env"].append(
        _from_annotation(peers.SLICE_VARIABLE, "jobset.sigs.k8s.io/job-index")
    )
    template = {"metadata": {"labels": job.labels}, "spec": _job_spec(job, pod)}
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": metadata,
        "spec": {
            **_lifetime(job),
            "failurePolicy": {"maxRestarts": 0},
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "replicatedJobs": [
                {"name": _REPLICATED_JOB, "replicas": slice_.slices, "template": template}
            ],
        },
    }


def indexed_job(job: Job, identity: Identity) -> Manifest:
    pod = _pod(job, identity, f"{job.child_name}-0.{job.child_name}")
    pod["spec"]["subdomain"] = job.child_name
    if _slices_are_pools(job):
        pod["spec"]["affinity"] = _exclusive_placement(job)
    spec = _job_spec(job, pod) | _lifetime(job)
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": _metadata(job), "spec": spec}


def trial_pod(job: Job, identity: Identity) -> Manifest:
    """One like the workers', to put before the cluster's admission in a dry run."""
    pod = _pod(job, identity, job.child_name)
    pod["metadata"]["name"] = f"{job.child_name}-trial"
    return {"apiVersion": "v1", "kind": "Pod", **pod}


def headless_service(job: Job, job_uid: str) -> Manifest:
    """Gives an Indexed Job's pods their host names, and goes when the job does."""
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job.child_name, "uid": job_uid}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": job.child_name, "labels": job.labels, "ownerReferences": [owner]},
        "spec": {
            "clusterIP": "None",
            "selector": {JOB_LABEL: job.child_name},
            "publishNotReadyAddresses": True,
        },
    }


def lease_seconds(job: Job) -> int:
    """The launcher keeps a Job's deadline this far ahead.

    Once it is gone, that frees the chips of workers that cannot start, and so hear no heartbeat.
    """
    return round(3 * 60 * job.run.settings.launch.heartbeat_minutes) + 30


def _slices_are_pools(job: Job) -> bool:
    slice_ = job.run.settings.hardware
    return slice_.platform == "tpu" and slice_.hosts > slice_.slices


def _exclusive_placement(job: Job) -> Manifest:
    """Keep a job's pods in one node pool, and other jobs' pods out of it.

    Pods are bound one by one, so two jobs could each get a part of a pool, and neither start.
    """

    def term(*expressions: Manifest, **scope: Any) -> Manifest:
        selector = {"matchExpressions": list(expressions)}
        return {"labelSelector": selector, "topologyKey": _NODE_POOL, **scope}

    ours = {"key": JOB_LABEL, "operator": "In", "values": [job.child_name]}
    of_tpuflow = [{"key": JOB_LABEL, "operator": "Exists"}, ours | {"operator": "NotIn"}]
    of_job_sets = [{"key": "jobset.sigs.k8s.io/job-key", "operator": "Exists"}]
    others = [term(*these, namespaceSelector={}) for these in (of_tpuflow, of_job_sets)]
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    return {"podAffinity": {required: [term(ours)]}, "podAntiAffinity": {required: others}}


def _metadata(job: Job) -> Manifest:
    # The step's pod is no owner: it outlives a cancelled run, and may leave a live one.
    settings = job.run.settings
    labels, notes = job.labels, {WORK_NOTE: job.work, EXECUTION_NOTE: job.run.execution}
    if settings.kubeflow.queue:
        labels[QUEUE_LABEL] = settings.kubeflow.queue
        if settings.launch.capacity == "flex-start":
            seconds = str(round(settings.launch.max_hours * 3600))
            notes["provreq.kueue.x-k8s.io/maxRunDurationSeconds"] = seconds
    return {"name": job.child_name, "labels": labels, "annotations": notes}


def _lifetime(job: Job) -> Manifest:
    queued = bool(job.run.settings.kubeflow.queue)
    return {"suspend": queued, "ttlSecondsAfterFinished": KEEP_ENDED_SECONDS}


def _job_spec(job: Job, pod: Manifest) -> Manifest:
    slice_ = job.run.settings.hardware
    return {
        "completionMode": "Indexed",
        "completions": slice_.hosts // slice_.slices,
        "parallelism": slice_.hosts // slice_.slices,
        "backoffLimit": 0,
        "activeDeadlineSeconds": lease_seconds(job),
        "template": pod,
    }


def _pod(job: Job, identity: Identity, first_host: str) -> Manifest:
    settings = job.run.settings
    slice_, kubeflow = settings.hardware, settings.kubeflow
    shared_memory = {"name": "volume-0", "emptyDir": {"medium": "Memory"}}
    volumes: list[tuple[str, Manifest]] = [("/dev/shm", shared_memory), *named_volumes(settings)]
    chips = {gke.RESOURCES[slice_.platform]: str(slice_.chips_per_host)}
    container = {
        "name": CONTAINER,
        "image": settings.worker_image,
        "command": [word.replace("$", "$$") for word in job.child_command],  # else $(X) expands
        "env": [
            {"name": peers.COORDINATOR_VARIABLE, "value": f"{first_host}:{COORDINATOR_PORT}"},
            _from_annotation(peers.HOST_VARIABLE, "batch.kubernetes.io/job-completion-index"),
            *secret_variables(settings),
        ],
        "resources": {"requests": chips, "limits": chips},
        "volumeMounts": [{"name": volume["name"], "mountPath": path} for path, volume in volumes],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec = {
        "restartPolicy": "Never",
        "securityContext": {  # with the container's, what the `restricted` level asks for
            "runAsNonRoot": True,
            "runAsUser": identity.user,
            "runAsGroup": identity.group,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "activeDeadlineSeconds": max(1, round(settings.launch.max_hours * 3600)),
        "terminationGracePeriodSeconds": GRACE_SECONDS,
        "nodeSelector": gke.node_selector(settings),
        "tolerations": gke.tolerations(settings),
        "containers": [container],
        "volumes": [volume for _, volume in volumes],
        "imagePullSecrets": [{"name": name} for name in kubeflow.image_pull_secrets],
    }
    if identity.account:
        spec["serviceAccountName"] = identity.account
    notes = {
        "sidecar.istio.io/inject": "false",
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    }
    return {"metadata": {"labels": job.labels, "annotations": notes}, "spec": spec}


def secret_variables(settings: Settings) -> list[Manifest]:
    return [
        {"name": key, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
        for secret, keys in settings.kubeflow.secrets.items()
        for key in keys
    ]


def named_volumes(settings: Settings) -> list[tuple[str, Manifest]]:
    """Those of the settings, each with its path."""
    kubeflow = settings.kubeflow
    sources: list[tuple[str, Manifest]] = [
        (p, {"persistentVolumeClaim": {"claimName": c}}) for c, p in kubeflow.volumes.items()
    ]
    sources += [(p, {"secret": {"secretName": s}}) for s, p in kubeflow.secret_files.items()]
    return [(path, {"name": f"volume-{n}", **it}) for n, (path, it) in enumerate(sources, 1)]


def _from_annotation(variable: str, annotation: str) -> Manifest:
    field = {"fieldPath": f"metadata.annotations['{annotation}']"}
    return {"name": variable, "valueFrom": {"fieldRef": field}}

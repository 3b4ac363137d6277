"""What every task needs beside its inputs: resources, retries, volumes and secrets."""

from collections.abc import Callable
from typing import Any

from kfp import dsl, kubernetes

from tpuflow.components.library import STEPS, Components
from tpuflow.config.settings import Settings

LAUNCHERS = ("train", "trial", "evaluate", "promote", "predict", "command")
# CPUs and gibibytes. On Kubeflow they are requests, and a step may use more.
LIGHT, HEAVY = (0.5, 2), (2, 8)
VERTEX_LIGHT, VERTEX_HEAVY = (2, 8), (8, 32)


def configured(components: Components, settings: Settings, target: str) -> Components:
    """Return components whose tasks come ready for a cluster."""
    identity = {"default_run_id": dsl.PIPELINE_JOB_ID_PLACEHOLDER}
    if target == "kubeflow":
        identity["run_name"] = dsl.PIPELINE_JOB_NAME_PLACEHOLDER

    def configuring(name: str) -> Callable[..., Any]:
        extra = identity if name == "resolve" else {}
        return lambda **inputs: _configure(getattr(components, name)(**inputs, **extra), name)

    def _configure(task: Any, name: str) -> Any:
        # KFP's cache cannot see the data behind a URI. Each step finds its own earlier work.
        task.set_caching_options(False)
        if name in LAUNCHERS:
            # For a launcher that is evicted. On Kubeflow, the last value is a window from the
            # first attempt, after which there are no retries.
            task.set_retry(3, backoff_duration="10s", backoff_max_duration="30d")
        heavy = name in ("prepare", "shard", "trial") or name in (
            ("train", "predict", "command") if settings.on_cpu else ("plan",)
        )
        if target == "vertex":  # which picks a machine by the limits
            cpus, memory = VERTEX_HEAVY if heavy else VERTEX_LIGHT
            return task.set_cpu_limit(str(cpus)).set_memory_limit(f"{memory}G")
        share, memory = HEAVY if heavy else LIGHT
        _mount(task, settings)
        return task.set_cpu_request(str(share)).set_memory_request(f"{memory}Gi")

    return Components(**{name: configuring(name) for name in STEPS})


def drop_retry_windows(pipeline: Any) -> None:
    """Vertex reads the window as the longest delay, and the SDK always writes one."""
    spec = pipeline.pipeline_spec
    for component in (spec.root, *spec.components.values()):
        for task in component.dag.tasks.values():
            if task.HasField("retry_policy"):
                task.retry_policy.ClearField("backoff_max_duration")


def _mount(task: Any, settings: Settings) -> None:
    kubeflow = settings.kubeflow
    for claim, path in kubeflow.volumes.items():
        kubernetes.mount_pvc(task, claim, path)
    for secret, keys in kubeflow.secrets.items():
        # None leaves out a field that KFP before 2.15 refuses.
        kubernetes.use_secret_as_env(task, secret, {key: key for key in keys}, optional=None)
    for secret, path in kubeflow.secret_files.items():
        kubernetes.use_secret_as_volume(task, secret, path)
    if kubeflow.image_pull_secrets:
        kubernetes.set_image_pull_secrets(task, kubeflow.image_pull_secrets)

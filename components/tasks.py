"""What every task needs beside its inputs: resources, retries, volumes and secrets."""

from typing import Any

from kfp import dsl, kubernetes
from kfp.dsl.pipeline_context import Pipeline
from kfp.dsl.python_component import PythonComponent

from tpuflow.components import local_conditions
from tpuflow.components.library import STEPS, Components
from tpuflow.config import run_form
from tpuflow.config.settings import Settings

LAUNCHERS = ("train", "trial", "evaluate", "promote", "predict", "command")
ALWAYS_HEAVY = ("prepare", "shard", "trial")
# CPUs and gibibytes. On Kubeflow they are requests, and a step may use more.
LIGHT, HEAVY = (0.5, 2), (2, 8)
VERTEX_LIGHT, VERTEX_HEAVY = (2, 8), (8, 32)


class Configured(PythonComponent):
    """A component whose tasks come ready for a cluster."""

    def __init__(self, name: str, plain: Any, target: str, settings: Settings | None) -> None:
        super().__init__(plain.component_spec, plain.python_func)
        self._step, self._target, self._settings = name, target, settings

    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        if self._settings and "settings" in self.component_spec.inputs:
            inputs.setdefault("settings", run_form.shield(run_form.as_document(self._settings)))
        if not Pipeline.get_default_pipeline():  # then kfp.local runs it at once
            return super().__call__(*arguments, **inputs)
        return self._configure(super().__call__(*arguments, **self._identity() | inputs))

    def _identity(self) -> dict[str, str]:
        if self._step != "resolve":
            return {"job_id": dsl.PIPELINE_JOB_ID_PLACEHOLDER} if self._step == "notify" else {}
        named = {"run_name": dsl.PIPELINE_JOB_NAME_PLACEHOLDER}
        return (named if self._target == "kubeflow" else {}) | {
            "default_run_id": dsl.PIPELINE_JOB_ID_PLACEHOLDER,
        }

    def _configure(self, task: Any) -> Any:
        name, settings, is_vertex = self._step, self._settings, self._target == "vertex"
        # KFP's cache cannot see the data behind a URI. Each step finds its own earlier work.
        task.set_caching_options(False)
        if name in LAUNCHERS:
            # For a launcher that is evicted. On Kubeflow, the last value is a window from the
            # first attempt, after which there are no retries.
            task.set_retry(3, "10s", backoff_max_duration="1h" if is_vertex else "30d")
        computing = ("train", "predict", "command")  # unless they only watch a child job
        if not settings:
            is_heavy = name in (*ALWAYS_HEAVY, *computing, "plan")
        else:
            is_heavy = name in (*ALWAYS_HEAVY, *(computing if settings.on_cpu else ("plan",)))
        if is_vertex:  # which picks a machine by the limits
            cpus, memory = VERTEX_HEAVY if is_heavy else VERTEX_LIGHT
            return task.set_cpu_limit(str(cpus)).set_memory_limit(f"{memory}G")
        share, memory = HEAVY if is_heavy else LIGHT
        if settings:
            mount(task, settings)
        return task.set_cpu_request(str(share)).set_memory_request(f"{memory}Gi")


def configured(plain: Components, settings: Settings | None, target: str) -> Components:
    local_conditions.mend()
    return Components(**{n: Configured(n, getattr(plain, n), target, settings) for n in STEPS})


def drop_retry_windows(pipeline: Any) -> None:
    """Vertex reads the window as the longest delay, and the SDK always writes one."""
    spec = pipeline.pipeline_spec
    for component in (spec.root, *spec.components.values()):
        for task in component.dag.tasks.values():
            if task.HasField("retry_policy"):
                task.retry_policy.ClearField("backoff_max_duration")


def mount(task: Any, settings: Settings) -> None:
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

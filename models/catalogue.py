"""The tables of models and tasks. Reading them imports no JAX."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tpuflow.core.errors import InputError, suggest

MODELS = {
    "mlp": "tpuflow.models.mlp:Mlp",
    "cnn": "tpuflow.models.cnn:Cnn",
    "vit": "tpuflow.models.vit:Vit",
}


@dataclass(frozen=True)
class Metric:
    higher_is_better: bool
    is_share: bool = False


@dataclass(frozen=True)
class TaskEntry:
    location: str
    metrics: Mapping[str, Metric]  # the first is the one that models are judged by, unless set


_SHARE, _ERROR = Metric(higher_is_better=True, is_share=True), Metric(higher_is_better=False)

TASKS = {
    "classify": TaskEntry(
        "tpuflow.models.classify:Classify", {"accuracy": _SHARE, "macro_f1": _SHARE, "loss": _ERROR}
    ),
}


def model_location(name: str) -> str:
    if name not in MODELS:
        raise InputError(f"model.name: unknown model {name!r:.80}. {suggest(name, list(MODELS))}")
    return MODELS[name]


def model_class(name: str) -> Any:
    return pkgutil.resolve_name(model_location(name))


def task_entry(name: str) -> TaskEntry:
    if name not in TASKS:
        raise InputError(f"task: unknown task {name!r:.80}. {suggest(name, list(TASKS))}")
    return TASKS[name]


def judged_metric(task: str, name: str) -> tuple[str, Metric]:
    """Return the metric that `promote.metric` names, or the task's main one."""
    metrics = task_entry(task).metrics
    name = name or next(iter(metrics))
    if name not in metrics:
        raise InputError(
            f"promote.metric: {task} has no metric {name!r:.80}. {suggest(name, list(metrics))}"
        )
    return name, metrics[name]

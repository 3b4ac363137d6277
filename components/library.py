"""Builds the KFP components for one image and target."""

import dataclasses
import pkgutil
from typing import Any

from kfp import dsl
from kfp.dsl.structures import InputSpec

from tpuflow.components.step_script import script
from tpuflow.config.targets import check_target


@dataclasses.dataclass(frozen=True)
class Components:
    """Each is the function of that name in `<name>/component.py`, or in that of its `_HOMES`."""

    resolve: Any
    divide: Any
    shard: Any
    prepare: Any
    plan: Any
    trials: Any
    trial: Any
    pick: Any
    train: Any
    checkpoint: Any
    evaluate: Any
    promote: Any
    predict: Any
    report: Any
    command: Any
    notify: Any


PLACEHOLDER_IMAGE = "image-not-set.invalid/tpuflow:placeholder"
STEPS = tuple(field.name for field in dataclasses.fields(Components))
_HOMES = dict.fromkeys(("divide", "shard"), "prepare") | dict.fromkeys(
    ("trials", "trial", "pick"), "sweep"
)
# What the graph calls a step whose own name would tell a stranger little. These are not display
# names, because KFP 2.5 cannot find the outputs of a task that has one.
TASK_NAMES = {name: name for name in STEPS} | {
    "divide": "find-unprepared-data",
    "shard": "prepare-share",
    "trials": "list-trials",
    "trial": "train-trial",
    "pick": "pick-best-trial",
}


def build(image: str, target: str, has_status: bool = True) -> Components:
    """Without `has_status`, the exit handler asks for no final status, which KFP 2.5 lacks."""
    check_target(target)
    built = Components(**{name: _component(name, image, target) for name in STEPS})
    if has_status:
        built.notify.component_spec.inputs["status"] = InputSpec(
            "PipelineTaskFinalStatus", optional=True
        )
    return built


def function_of(name: str) -> Any:
    return pkgutil.resolve_name(f"tpuflow.components.{_HOMES.get(name, name)}.component:{name}")


def _component(name: str, image: str, target: str) -> Any:
    component: Any = dsl.component(function_of(name), base_image=image, install_kfp_package=False)
    component.name = component.component_spec.name = TASK_NAMES[name]
    container = component.component_spec.implementation.container
    container.command = ["sh", "-ec", script(component.name, image, target), container.command[-1]]
    return component

"""Builds the KFP components for one image and target."""

import dataclasses
import pkgutil
from typing import Any

from kfp import dsl

import tpuflow
from tpuflow.components.launch.platforms import check_target
from tpuflow.components.step import IMAGE_VARIABLE, TARGET_VARIABLE, VERSION_VARIABLE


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


STEPS = tuple(field.name for field in dataclasses.fields(Components))
_HOMES = dict.fromkeys(("divide", "shard"), "prepare") | dict.fromkeys(
    ("trials", "trial", "pick"), "sweep"
)


def build(image: str, target: str) -> Components:
    check_target(target)
    return Components(**{name: _component(name, image, target) for name in STEPS})


def _component(name: str, image: str, target: str) -> Any:
    function = pkgutil.resolve_name(f"tpuflow.components.{_HOMES.get(name, name)}.component:{name}")
    component: Any = dsl.component(function, base_image=image, install_kfp_package=False)
    container = component.component_spec.implementation.container
    # In place of KFP's shell, or a step would never hear that its run is cancelled.
    container.command = [
        word.replace("_KFP_RUNTIME=true python3", "export _KFP_RUNTIME=true; exec python3")
        for word in container.command
    ]
    container.env = {
        IMAGE_VARIABLE: image,
        TARGET_VARIABLE: target,
        VERSION_VARIABLE: tpuflow.__version__,
    }
    return component

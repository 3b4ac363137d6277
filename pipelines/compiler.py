"""Compiles pipelines and components to YAML. It reads no data and imports no JAX."""

import dataclasses
from pathlib import Path
from typing import Any

from kfp import compiler

from tpuflow.components import library
from tpuflow.config import run_form
from tpuflow.config.pipeline_kinds import PIPELINES, kind_of
from tpuflow.config.settings import Settings
from tpuflow.pipelines.assembly import Assembly


def compile_pipeline(
    settings: Settings, pipeline: str, target: str, path: Path, **options: bool
) -> None:
    _write(Assembly(settings, pipeline, target).whole(**options), path)


def compile_target(settings: Settings, target: str, folder: Path) -> list[Path]:
    """Write every pipeline and component for one target, and return the files."""
    components = library.build(settings.image or library.PLACEHOLDER_IMAGE, target)
    for component in (components.resolve, components.notify) if settings.storage else ():
        document = run_form.on_one_line(settings.model_dump_json(exclude_defaults=True))
        inputs = component.component_spec.inputs
        inputs["settings"] = dataclasses.replace(
            inputs["settings"], default=document, optional=True
        )
    built = {}
    for pipeline in PIPELINES:
        built[pipeline] = (assembly := Assembly(settings, pipeline, target)).whole()
        if not kind_of(pipeline).runs_command:
            built[f"nested/{pipeline}"] = assembly.nested(takes_data=True)
    built |= {f"components/{name}": getattr(components, name) for name in library.STEPS}
    return [_write(found, folder / target / f"{name}.yaml") for name, found in built.items()]


def _write(component: Any, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    compiler.Compiler().compile(component, str(path))
    return path

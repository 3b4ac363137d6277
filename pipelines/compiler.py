"""Compiles pipelines and components to YAML. It reads no data and imports no JAX."""

import pkgutil
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kfp import compiler, dsl

from tpuflow.components import library
from tpuflow.config import run_form
from tpuflow.config.pipeline_kinds import PIPELINES
from tpuflow.config.settings import Settings
from tpuflow.pipelines import tasks

PLACEHOLDER_IMAGE = "image-not-set.invalid/tpuflow:placeholder"


def pipeline_name(settings: Settings, pipeline: str) -> str:
    """Both platforms take lower-case letters, digits and hyphens, starting with a letter."""
    name = re.sub("[^a-z0-9]+", "-", f"{settings.name}-{pipeline}".lower())
    return name if name[0].isalpha() else f"tpuflow-{name}"


def graph_of(use: library.Components, settings: Settings, pipeline: str) -> Callable[..., None]:
    """The function that wires the steps. Its parameters are the run form."""
    document = run_form.shield(settings.model_dump_json(indent=1))
    graph = pkgutil.resolve_name(f"tpuflow.pipelines.{pipeline}:graph")
    return graph(use, settings, document, run_form.defaults(settings, pipeline))


def compile_pipeline(settings: Settings, pipeline: str, target: str, path: Path) -> None:
    settings = settings.for_pipeline(pipeline)
    plain = library.build(settings.image or PLACEHOLDER_IMAGE, target)
    components = tasks.configured(plain, settings, target)
    function = graph_of(components, settings, pipeline)
    built = dsl.pipeline(function, name=pipeline_name(settings, pipeline))
    if target == "vertex":
        tasks.drop_retry_windows(built)
    _write(built, path)


def compile_target(settings: Settings, target: str, folder: Path) -> list[Path]:
    """Write every pipeline and component for one target, and return the files."""
    components = library.build(settings.image or PLACEHOLDER_IMAGE, target)
    files = []
    for pipeline in PIPELINES:
        files.append(folder / target / f"{pipeline}.yaml")
        compile_pipeline(settings, pipeline, target, files[-1])
    for name in library.STEPS:
        files.append(folder / target / "components" / f"{name}.yaml")
        _write(getattr(components, name), files[-1])
    return files


def _write(component: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    compiler.Compiler().compile(component, str(path))

"""Runs a pipeline's graph with no KFP between its steps: each is called as it is wired."""

import functools
import inspect
import tempfile
import types

from kfp.dsl.types import type_annotations

from tpuflow.components import library
from tpuflow.config import run_form
from tpuflow.pipelines.assembly import graph_of


def run_graph(settings, pipeline, run_id, given=None, **form):
    # With several tasks to prepare, the graph would have a loop, which only KFP can run.
    launch = settings.launch.model_copy(update={"prepare_tasks": 1})
    settings = settings.model_copy(update={"launch": launch}).for_pipeline(pipeline)
    with tempfile.TemporaryDirectory() as folder:
        steps = {name: functools.partial(_call, name, folder) for name in library.STEPS}
        given = {"from_form": True} | (given or {})
        graph = graph_of(library.Components(**steps), settings, pipeline, **given)
        graph(run_id=run_form.shield(run_id), **form)


def _call(name, folder, /, **inputs):
    function = library.function_of(name)
    outputs = {
        key: type_annotations.get_io_artifact_class(kind)(uri=f"{folder}/{name}-{key}")
        for key, kind in inspect.get_annotations(function).items()
        if type_annotations.is_artifact_wrapped_in_Output(kind)
    }
    try:
        values = function(**inputs, **outputs)
    except SystemExit as ending:
        raise ending.__context__ from None  # the error that the step has reported
    names = getattr(inspect.get_annotations(function)["return"], "_fields", ())
    outputs |= dict(zip(names, values or (), strict=False))
    return types.SimpleNamespace(output=next(iter(outputs.values()), values), outputs=outputs)

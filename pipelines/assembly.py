"""Makes a KFP pipeline of a graph: one to start from the run form, or one to nest."""

import dataclasses
import functools
import inspect
import pkgutil
import re
from collections.abc import Callable
from typing import Any

from kfp import dsl
from kfp.dsl.graph_component import GraphComponent
from kfp.dsl.pipeline_context import Pipeline

from tpuflow.components import library, tasks
from tpuflow.config import run_form
from tpuflow.config.settings import Settings
from tpuflow.pipelines.vertex_email import vertex_pipelines_notification_email

_DATA = inspect.Parameter("data", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=dsl.Dataset)


def pipeline_name(settings: Settings, pipeline: str) -> str:
    """Both platforms take lower-case letters, digits and hyphens, starting with a letter."""
    name = re.sub("[^a-z0-9]+", "-", f"{settings.name}-{pipeline}".lower())
    return name if name[0].isalpha() else f"tpuflow-{name}"


def graph_of(
    use: library.Components, settings: Settings, pipeline: str, **given: Any
) -> Callable[..., Any]:
    """The function that wires the steps. Its parameters are the run form.

    `given` are further inputs of the resolve step.
    """
    graph = pkgutil.resolve_name(f"tpuflow.pipelines.{pipeline}:graph")
    document = run_form.shield(run_form.as_document(settings))
    resolve = functools.partial(use.resolve, settings=document, **given)
    return graph(
        dataclasses.replace(use, resolve=resolve), settings, run_form.defaults(settings, pipeline)
    )


class Assembly:
    def __init__(self, settings: Settings, pipeline: str, target: str) -> None:
        self._settings, self._pipeline, self._target = (
            settings.for_pipeline(pipeline),
            pipeline,
            target,
        )
        self._name = pipeline_name(settings, pipeline)
        self._mails = target == "vertex" and bool(settings.notify.email)
        self._notifies = self._mails or bool(settings.notify.webhook)

    def whole(self, may_notify: bool = True, is_sent: bool = False) -> Any:
        """KFP lets no output leave an exit handler, so with a notification there are none.

        Only one that `is_sent` to Vertex asks for the scheduled time, since kfp.local fails on
        that placeholder. On Kubeflow the step reads the time from its workflow.
        """
        timed = {"scheduled_time": dsl.PIPELINE_JOB_SCHEDULE_TIME_UTC_PLACEHOLDER}
        timed = timed if is_sent and self._target == "vertex" else {}
        use = self._components(has_status=self._target == "vertex")
        graph = graph_of(use, self._settings, self._pipeline, from_form=True, **timed)
        if not (may_notify and self._notifies):
            return self._built(graph, inspect.signature(graph), graph)

        def handled(**form: Any) -> None:
            first, *others = self._handlers(use, form)
            with dsl.ExitHandler(first()) as steps:
                graph(**form)
            for other in others:
                other().after(steps).ignore_upstream_failure()

        return self._built(handled, inspect.signature(graph).replace(return_annotation=None), graph)

    def nested(self, takes_data: bool) -> Any:
        use = self._components(has_status=True)
        usual = graph_of(use, self._settings, self._pipeline)
        signature = inspect.signature(usual)
        if takes_data:
            fields = [it for name, it in signature.parameters.items() if name != "data_source"]
            signature = signature.replace(parameters=[_DATA, *fields])

        def on_data(data: Any, **form: Any) -> Any:
            return graph_of(use, self._settings, self._pipeline, data=data)(data_source="", **form)

        body = on_data if takes_data else usual
        if not self._notifies:
            return self._built(body, signature, usual)
        inner = self._built(body, signature, usual, "-steps")

        def handled(**form: Any) -> Any:
            steps = inner(**form)
            for handler in self._handlers(use, form):
                handler().after(steps).ignore_upstream_failure()
            return signature.return_annotation(**steps.outputs)

        return self._built(handled, signature, usual)

    def _components(self, has_status: bool) -> library.Components:
        image = self._settings.image or library.PLACEHOLDER_IMAGE
        return tasks.configured(
            library.build(image, self._target, has_status), self._settings, self._target
        )

    def _handlers(self, use: library.Components, form: dict[str, Any]) -> list[Callable[[], Any]]:
        def mail() -> Any:
            recipients = list(self._settings.notify.email)
            return vertex_pipelines_notification_email(recipients=recipients).set_caching_options(
                False
            )

        def post() -> Any:
            return use.notify(
                pipeline=self._pipeline, storage=form["storage"], overrides=form["overrides"]
            )

        return [mail] * self._mails + [post] * bool(self._settings.notify.webhook)

    def _built(
        self, body: Callable[..., Any], signature: inspect.Signature, like: Any, suffix: str = ""
    ) -> Any:
        def function(*values: Any) -> Any:
            return body(**signature.bind(*values).arguments)

        function.__dict__["__signature__"], function.__doc__ = signature, like.__doc__
        # KFP builds one pipeline at a time, and this one may be asked for from within another.
        outer, Pipeline._default_pipeline = Pipeline.get_default_pipeline(), None
        try:
            built = dsl.pipeline(function, name=self._name + suffix)
        finally:
            Pipeline._default_pipeline = outer
        if self._target == "vertex":
            tasks.drop_retry_windows(built)
        return built


class Nestable(GraphComponent):
    """Kubeflow cannot leave a pipeline's artifact input empty, so `data` makes it another one."""

    def __init__(self, assembly: Assembly) -> None:
        self.__dict__.update(assembly.nested(takes_data=False).__dict__)
        self._assembly = assembly

    def __call__(self, *arguments: Any, **inputs: Any) -> Any:
        built: Any = self._assembly.nested(takes_data=True) if "data" in inputs else super()
        # All are given, or kfp.local would fill one from a parameter of the same name outside.
        fields = self.component_spec.inputs.items()
        unused = "data_source" * ("data" in inputs)
        defaults = {name: field.default for name, field in fields if name != unused}
        return built.__call__(*arguments, **defaults | inputs)

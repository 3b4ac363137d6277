"""Lets `dsl.If` on a named output work under kfp.local.

Up to kfp 2.18 it finds only an output that is called `Output`, and takes any other condition for
false without failing. A branch on `promoted` would then be skipped in silence.
"""

import contextlib
import functools
from typing import Any

from kfp.local.orchestrator.enhanced_dag_orchestrator import ConditionEvaluator


@functools.cache
def mend() -> None:
    usual = getattr(ConditionEvaluator, "_resolve_pipeline_channel", None)

    def resolve(reference: str, outputs: Any) -> Any:
        task, _, name = reference.removeprefix("pipelinechannel--").rpartition("-")
        with contextlib.suppress(ValueError, KeyError):
            return outputs.get_task_output(task, name)
        return usual(reference, outputs) if usual else None

    ConditionEvaluator._resolve_pipeline_channel = staticmethod(resolve)

"""Tells whether a user's code still makes a stored model the model that it was."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpuflow.core import user_code
from tpuflow.core.errors import InputError
from tpuflow.engine.network import Network, Weights
from tpuflow.models.runtime import Runtime
from tpuflow.models.spec import ModelSpec
from tpuflow.parallel import sharding
from tpuflow.runs.registry import Model, TaskProbe

ROWS, VALUES = 8, 256  # the most of each output
TOLERANCE = 2e-3  # of the largest output. Chips round otherwise than CPUs, even in float32


class Probe:
    """Gives a model's outputs for fixed inputs. Every host must call it."""

    def __init__(self, spec: ModelSpec, mesh: Mesh) -> None:
        self._is_own = user_code.is_reference(spec.name)
        self._task_code = _task_code(spec)
        if self._is_own or self._task_code:
            # With a runtime that knows no mesh, for the rows must be the same on any.
            network = Network(spec, mesh, "float32", runtime=Runtime())
            self._outputs, self._answers = (
                jax.jit(functools.partial(it, network), out_shardings=sharding.replicated(mesh))
                for it in (_outputs, _answers)
            )

    def outputs(self, weights: Weights) -> tuple[float, ...]:
        return _values(self._outputs, weights) if self._is_own else ()

    def answers(self, weights: Weights) -> TaskProbe | None:
        code = self._task_code
        return TaskProbe(code=code, answers=_values(self._answers, weights)) if code else None

    def fields(self, weights: Weights) -> dict[str, Any]:
        """Of a checkpoint's manifest."""
        return {"probe": self.outputs(weights), "task_probe": self.answers(weights)}


def _values(program: Any, weights: Weights) -> tuple[float, ...]:
    with jax.default_matmul_precision("highest"):
        outputs = program(weights).addressable_data(0)
    return tuple(np.nan_to_num(np.asarray(outputs, np.float32)).tolist())


def _outputs(network: Network, weights: Weights) -> jax.Array:
    task, batch = network.task, network.with_vectors(weights, network.task.example(ROWS))
    main = task.outputs(network.bind(weights), batch).main
    found = [leaf for leaf in jax.tree.leaves(main) if isinstance(leaf, jax.Array)]
    return _sampled(found or task.predict(main, batch))


def _answers(network: Network, weights: Weights) -> jax.Array:
    batch = network.with_vectors(weights, network.task.example(ROWS))
    found = network.task.answers(network.bind(weights), batch)
    # A custom task may add columns, and a class's number would dwarf its probabilities.
    return _sampled(next((found[it] for it in ("prediction", "scores") if it in found), found))


def _sampled(arrays: Any) -> jax.Array:
    leaves = jax.tree.leaves(arrays)
    return jnp.concatenate([it.ravel()[:: 1 + it.size // VALUES].astype("f4") for it in leaves])


def _task_code(spec: ModelSpec) -> str:
    """Empty unless a user's task has a say in the predictions of rows."""
    if not user_code.is_reference(spec.task) or spec.preprocessing.row.is_packed:
        return ""
    has_say = hasattr(user_code.find(spec.task, "task"), "forward")
    return user_code.fingerprint(spec.task, "task") if has_say else ""


def _differ(then: Sequence[float], now: Sequence[float]) -> bool:
    if len(then) != len(now):
        return True
    return bool(abs(np.subtract(then, now)).max() > TOLERANCE * np.abs(then).max())


def has_other_code(spec: ModelSpec) -> bool:
    if not user_code.is_reference(spec.name):
        return False
    return user_code.fingerprint(spec.name, "model.name") != spec.options["tpuflow_code"]


def check_same_model(model: Model, weights: Weights, mesh: Mesh) -> None:
    if not has_other_code(model.spec):
        return
    if _differ(model.probe, Probe(model.spec, mesh).outputs(weights)):
        finding = "gives other outputs" if model.probe else "cannot be shown to give the same"
        raise InputError(
            f"model.name: the code of {model.spec.name} has changed since {model.uri} was trained, "
            f"and {finding}. Restore that code, and give the changed class another name."
        )


def check_same_task(model: Model, network: Network, weights: Weights) -> None:
    """For predicting alone. A champion is scored by today's task, as its challenger is."""
    if not (then := model.task_probe) or then.code == _task_code(model.spec):
        return
    now = None if network.quantized else Probe(model.spec, network.mesh).answers(weights)
    if not now or _differ(then.answers, now.answers):
        raise InputError(
            f"task: the code of {model.spec.task} has changed since {model.uri} was trained, and "
            "it may now predict otherwise. Restore that code, and give the changed class another "
            "name, or promote a model that was trained with it."
        )

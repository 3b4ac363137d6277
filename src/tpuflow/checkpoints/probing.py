"""Tells whether a user's code still makes a stored model the model that it was."""

import functools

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
from tpuflow.runs.registry import Model

ROWS, VALUES = 8, 256  # the most of each output
TOLERANCE = 2e-3  # of the largest output. Chips round otherwise than CPUs, even in float32


class Probe:
    """Gives a model's outputs for fixed inputs. Every host must call it."""

    def __init__(self, spec: ModelSpec, mesh: Mesh) -> None:
        self._is_own = user_code.is_reference(spec.name)
        if self._is_own:
            # With a runtime that knows no mesh, for the rows must be the same on any.
            outputs = functools.partial(_outputs, Network(spec, mesh, "float32", runtime=Runtime()))
            self._outputs = jax.jit(outputs, out_shardings=sharding.replicated(mesh))

    def __call__(self, weights: Weights) -> tuple[float, ...]:
        if not self._is_own:
            return ()
        with jax.default_matmul_precision("highest"):
            outputs = self._outputs(weights).addressable_data(0)
        return tuple(np.nan_to_num(np.asarray(outputs, np.float32)).tolist())


def _outputs(network: Network, weights: Weights) -> jax.Array:
    task, batch = network.task, network.with_vectors(weights, network.task.example(ROWS))
    main = task.outputs(network.bind(weights), batch).main
    found = [leaf for leaf in jax.tree.leaves(main) if isinstance(leaf, jax.Array)]
    found = found or jax.tree.leaves(task.predict(main, batch))
    return jnp.concatenate([it.ravel()[:: 1 + it.size // VALUES].astype("f4") for it in found])


def has_other_code(spec: ModelSpec) -> bool:
    if not user_code.is_reference(spec.name):
        return False
    return user_code.fingerprint(spec.name, "model.name") != spec.options["tpuflow_code"]


def check_same_model(model: Model, weights: Weights, mesh: Mesh) -> None:
    if not has_other_code(model.spec):
        return
    then, now = np.array(model.probe), np.array(Probe(model.spec, mesh)(weights))
    if then.shape != now.shape or abs(then - now).max() > TOLERANCE * abs(then).max():
        finding = "gives other outputs" if model.probe else "cannot be shown to give the same"
        raise InputError(
            f"model.name: the code of {model.spec.name} has changed since {model.uri} was trained, "
            f"and {finding}. Restore that code, and give the changed class another name."
        )

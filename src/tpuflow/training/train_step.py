"""The training step: one jitted function that takes over the state's memory."""

import os

import jax
import jax.numpy as jnp

from tpuflow.checkpoints.arrays import Groups
from tpuflow.config.settings import TrainSettings
from tpuflow.engine.network import Network, Weights, shardings_of
from tpuflow.models.contracts import Arrays
from tpuflow.parallel import sharding
from tpuflow.training.gradients import mean_gradients
from tpuflow.training.optimizers import Optimizer

_DROPOUT_STREAM = 0xD20  # keeps a step's random key apart from those that made the weights
_LEVEL = "xla_backend_optimization_level"
_ADAMW = TrainSettings()


def state_shapes(network: Network, train: TrainSettings = _ADAMW) -> Groups:
    return {"weights": network.shapes, **Optimizer(network, train).shapes()}


def initial_state(
    network: Network, seed: int, given: Weights | None = None, train: TrainSettings = _ADAMW
) -> Groups:
    """Create what is not `given`, each device its own share."""
    given, shapes = given or {}, state_shapes(network, train)
    shapes["weights"] = {name: s for name, s in network.shapes.items() if name not in given}

    def create(given: Weights) -> Groups:
        weights = network.initial_weights(seed, given)
        made = {name: weights[name] for name in shapes["weights"]}
        return Optimizer(network, train).initial(weights) | {"weights": made}

    # The CPU's highest level takes several times as long over random numbers, and gains nothing.
    is_open = jax.default_backend() == "cpu" and _LEVEL not in os.environ.get("XLA_FLAGS", "")
    options = {_LEVEL: 2} if is_open else None
    state = network.jit(create, out_shardings=shardings_of(shapes), compiler_options=options)(given)
    return state | {"weights": state["weights"] | given}


def compile_step(network: Network, train: TrainSettings) -> jax.stages.Compiled:
    """Compile `(state, batch, step) -> (state, metrics)`. The mesh's devices need not exist."""
    return traced_step(network, train).lower().compile()


def traced_step(network: Network, train: TrainSettings) -> jax.stages.Traced:
    optimizer = Optimizer(network, train)

    def train_step(state: Groups, batch: Arrays, step: jax.Array) -> tuple[Groups, Arrays]:
        stream = jax.random.fold_in(jax.random.key(jnp.uint32(train.seed)), _DROPOUT_STREAM)
        key, weights = jax.random.fold_in(stream, step), state["weights"]
        batch = network.with_vectors(weights, network.task.for_training(batch, key, train.augment))
        means, gradients, weights = mean_gradients(
            network, weights, batch, key, train.accumulation or 1
        )
        state, figures = optimizer.apply(state | {"weights": weights}, batch, gradients, step)
        logged = {name if name == "loss" else f"train/{name}": it for name, it in means.items()}
        return state, logged | figures | {"tokens": network.task.tokens(batch)}

    shapes, everywhere = state_shapes(network, train), sharding.replicated(network.mesh)
    jitted = network.jit(
        train_step, donate_argnums=0, out_shardings=(shardings_of(shapes), everywhere)
    )
    step_shape = jax.ShapeDtypeStruct((), jnp.int32, sharding=everywhere)
    batch = network.batch_shapes(train.global_batch, sharding.batch_sharding(network.mesh))
    return jitted.trace(shapes, batch, step_shape)

"""The training step: one jitted function that takes over the state's memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tpuflow.components.engine.arrays import Groups
from tpuflow.components.engine.network import Network, Weights, shardings_of
from tpuflow.core import columns, sharding
from tpuflow.core.settings import TrainSettings
from tpuflow.models.contracts import MASK, Arrays

FINAL_RATE_SHARE = 0.01
_DROPOUT_STREAM = 0xD20  # keeps a step's random key apart from those that made the weights


def learning_rate(train: TrainSettings, step: Any) -> jax.Array:
    """A linear warm-up, then a cosine. Steps count from 0, and the first already learns."""
    warmup = int(train.warmup_share * train.steps)
    decay = optax.cosine_decay_schedule(train.learning_rate, train.steps - warmup, FINAL_RATE_SHARE)
    rising = train.learning_rate * (step + 1) / (warmup + 1)
    return jnp.where(step < warmup, rising, decay(jnp.maximum(step - warmup, 0)))


def state_shapes(network: Network) -> Groups:
    """The weights and Adam's two moments, each sharded like the weight that it belongs to."""
    moment = {name: network.shapes[name] for name in network.trainable}
    return {"weights": network.shapes, "mean": moment, "variance": moment}


def batch_shapes(network: Network, batch_size: int) -> Arrays:
    no_rows = columns.arrow_schema(network.spec.preprocessing.row).empty_table()
    placed = sharding.batch_sharding(network.mesh)
    return {
        name: jax.ShapeDtypeStruct((batch_size, *like.shape[1:]), like.dtype, sharding=placed)
        for name, like in (network.task.encode(no_rows) | {MASK: np.ones(0, np.float32)}).items()
    }


def initial_state(network: Network, seed: int) -> Groups:
    def create() -> Groups:
        weights = network.initial_weights(seed)
        zeros = {name: jnp.zeros_like(weights[name]) for name in network.trainable}
        return {"weights": weights, "mean": zeros, "variance": zeros}

    return jax.jit(create, out_shardings=shardings_of(state_shapes(network)))()


def compile_step(network: Network, train: TrainSettings) -> jax.stages.Compiled:
    """Compile `(state, batch, step) -> (state, readings)`. The mesh's devices need not exist."""

    def loss_of(params: Weights, weights: Weights, batch: Arrays, step: Any) -> tuple[Any, Weights]:
        stream = jax.random.fold_in(jax.random.key(jnp.uint32(train.seed)), _DROPOUT_STREAM)
        model = network.bind(weights | params, jax.random.fold_in(stream, step))
        total, weight = network.task.loss(model, batch)
        return total / jnp.maximum(weight, 1), network.weights_of(model)

    def train_step(state: Groups, batch: Arrays, step: jax.Array) -> tuple[Groups, Arrays]:
        params = {name: state["weights"][name] for name in network.trainable}
        (loss, weights), gradients = jax.value_and_grad(loss_of, has_aux=True)(
            params, state["weights"], batch, step
        )
        rate, norm = learning_rate(train, step), optax.tree.norm(gradients)
        gradients = optax.tree.scale(
            train.clip_norm / jnp.maximum(norm, train.clip_norm), gradients
        )
        moments = optax.ScaleByAdamState(step, state["mean"], state["variance"])
        updates, moments = optax.scale_by_adam().update(gradients, moments)
        for name, param in params.items():
            decay = train.weight_decay if param.ndim > 1 else 0  # not of biases and norms' scales
            weights[name] = param - rate * (updates[name] + decay * param)
        readings = {"loss": loss, "learning_rate": rate, "gradient_norm": norm}
        return {"weights": weights, "mean": moments.mu, "variance": moments.nu}, readings

    shapes, everywhere = state_shapes(network), sharding.replicated(network.mesh)
    jitted = jax.jit(train_step, donate_argnums=0, out_shardings=(shardings_of(shapes), everywhere))
    step_shape = jax.ShapeDtypeStruct((), jnp.int32, sharding=everywhere)
    return jitted.lower(shapes, batch_shapes(network, train.batch_size), step_shape).compile()

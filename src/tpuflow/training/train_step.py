"""The training step: one jitted function that takes over the state's memory."""

import os

import jax
import jax.numpy as jnp
import optax

from tpuflow.checkpoints.arrays import Groups
from tpuflow.config.settings import TrainSettings
from tpuflow.core.schema import input_column
from tpuflow.engine.network import Network, Weights, shardings_of
from tpuflow.models.catalogue import task_entry
from tpuflow.models.contracts import SALT, Arrays
from tpuflow.models.tasks.augmentation import augmented
from tpuflow.parallel import embedding_tables, sharding
from tpuflow.training.gradients import mean_gradients
from tpuflow.training.optimizers import Optimizer, learning_rate

FIRST_SQUARES = 0.1  # that Adagrad starts a table's sums from
_DROPOUT_STREAM = 0xD20  # keeps a step's random key apart from those that made the weights
_IMAGES, _SALT = 2**31, 2**31 + 1  # and these keys apart from those of the microbatches
_LEVEL = "xla_backend_optimization_level"
_ADAMW = TrainSettings()


def state_shapes(network: Network, train: TrainSettings = _ADAMW) -> Groups:
    squares = {name: network.shapes[name] for name in network.tables}
    return _stored(
        {"weights": network.shapes, **Optimizer(network, train).shapes(), "squares": squares}
    )


def initial_state(
    network: Network, seed: int, given: Weights | None = None, train: TrainSettings = _ADAMW
) -> Groups:
    """Create what is not `given`, each device its own share."""
    given, shapes = given or {}, state_shapes(network, train)
    shapes["weights"] = {name: s for name, s in network.shapes.items() if name not in given}

    def create(given: Weights) -> Groups:
        weights = network.initial_weights(seed) | given
        rest = Optimizer(network, train).initial({n: weights[n] for n in network.trainable})
        rest["squares"] = {n: jnp.full_like(weights[n], FIRST_SQUARES) for n in network.tables}
        return _stored(rest) | {"weights": {name: weights[name] for name in shapes["weights"]}}

    # The CPU's highest level takes several times as long over random numbers, and gains nothing.
    is_open = jax.default_backend() == "cpu" and _LEVEL not in os.environ.get("XLA_FLAGS", "")
    options = {_LEVEL: 2} if is_open else None
    state = jax.jit(create, out_shardings=shardings_of(shapes), compiler_options=options)(given)
    return state | {"weights": state["weights"] | given}


def compile_step(network: Network, train: TrainSettings) -> jax.stages.Compiled:
    """Compile `(state, batch, step) -> (state, metrics)`. The mesh's devices need not exist."""
    return traced_step(network, train).lower().compile()


def traced_step(network: Network, train: TrainSettings) -> jax.stages.Traced:
    optimizer = Optimizer(network, train)
    table_share = network.spec.make_config().adagrad_rate / train.peak_rate

    def train_step(state: Groups, batch: Arrays, step: jax.Array) -> tuple[Groups, Arrays]:
        stream = jax.random.fold_in(jax.random.key(jnp.uint32(train.seed)), _DROPOUT_STREAM)
        key, microbatches = jax.random.fold_in(stream, step), train.accumulation or 1
        batch = batch | _varied_images(
            network, train.augment, batch, jax.random.fold_in(key, _IMAGES)
        )
        batch[SALT] = jax.random.bits(jax.random.fold_in(key, _SALT), (train.global_batch,))
        batch = network.with_vectors(state["weights"], batch)
        loss, gradients, of_vectors, weights = mean_gradients(
            network, state["weights"], batch, key, microbatches
        )
        rate, norm = learning_rate(train, step), jnp.float32(optax.tree.norm(gradients))
        gradients = optax.tree.scale(
            train.clip_norm / jnp.maximum(norm, train.clip_norm), gradients
        )
        params = {name: weights[name] for name in network.trainable}
        params, after = optimizer.apply(state, params, gradients)
        after |= {"weights": weights | params, "squares": {}}
        for name, rows, vector_gradients in zip(
            network.tables, network.task.lookups(batch), of_vectors, strict=True
        ):
            before = weights[name], state["squares"][name]
            changed = embedding_tables.adagrad(
                network.mesh, *before, rows, vector_gradients, rate * table_share
            )
            after["weights"][name], after["squares"][name] = changed
        metrics = {"loss": loss, "learning_rate": rate, "gradient_norm": norm}
        metrics["tokens"] = network.task.tokens(batch)
        return _stored(after), metrics

    shapes, everywhere = state_shapes(network, train), sharding.replicated(network.mesh)
    jitted = jax.jit(train_step, donate_argnums=0, out_shardings=(shardings_of(shapes), everywhere))
    step_shape = jax.ShapeDtypeStruct((), jnp.int32, sharding=everywhere)
    batch = network.batch_shapes(train.global_batch, sharding.batch_sharding(network.mesh))
    return jitted.trace(shapes, batch, step_shape)


def _stored(groups: Groups) -> Groups:
    return {name: arrays for name, arrays in groups.items() if arrays}


def _varied_images(network: Network, how: str, batch: Arrays, key: jax.Array) -> Arrays:
    """A number to learn may well be a place or a brightness, so `auto` leaves those images be."""
    if how == "none" or (how == "auto" and task_entry(network.spec.task).learns_numbers):
        return {}
    inputs = network.spec.preprocessing.row.inputs
    names = [input_column(name) for name, column in inputs.items() if column.kind == "image"]
    return {name: augmented(batch[name], key, flips=how == "flips") for name in names}

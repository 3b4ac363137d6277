"""A batch's mean loss and its gradient, in one pass or in several that add up to the same."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from tpuflow.engine.network import Network, Weights
from tpuflow.models.contracts import VECTORS, Arrays
from tpuflow.parallel import sharding


def mean_gradients(
    network: Network, weights: Weights, batch: Arrays, key: jax.Array, microbatches: int
) -> tuple[jax.Array, Weights, list[jax.Array], Weights]:
    """Return the loss, its gradients, and the weights with the state that the passes changed.

    Sums are divided once, at the end, so every token weighs the same in any microbatch. The
    third result is the summed loss's gradient for each of the batch's vectors.
    """
    params = {name: weights[name] for name in network.trainable}
    tables = {name: weights[name] for name in network.tables}
    trained = params | tables
    rest = {name: array for name, array in weights.items() if name not in trained}

    def summed_loss(
        params: Weights, vectors: Any, rest: Weights, microbatch: Arrays, key: jax.Array
    ) -> Any:
        model = network.bind(rest | params | tables, key)
        total, count = network.task.loss(model, microbatch | {VECTORS: vectors})
        after = network.weights_of(model)
        return total, (count, {name: after[name] for name in rest})

    def sums(rest: Weights, microbatch: Arrays, key: jax.Array) -> tuple[Any, Weights, Any]:
        differentiate = jax.value_and_grad(summed_loss, (0, 1), has_aux=True)
        (total, (count, rest)), (gradients, of_vectors) = differentiate(
            params, microbatch.get(VECTORS, []), rest, microbatch, key
        )
        placed = {name: network.shapes[name].sharding for name in gradients}
        return (total, count, jax.lax.with_sharding_constraint(gradients, placed)), rest, of_vectors

    def add_microbatch(carried: tuple[Any, Weights], scanned: tuple[Arrays, jax.Array]) -> Any:
        more, rest, of_vectors = sums(carried[1], *scanned)
        return (optax.tree.add(carried[0], more), rest), of_vectors

    def cut(array: jax.Array) -> jax.Array:
        """Every microbatch takes rows of every device, so no row moves."""
        cuts = array.reshape(-1, microbatches, *array.shape[1:]).swapaxes(0, 1)
        placed = sharding.activation_sharding(network.mesh, cuts.shape, (None, "batch"))
        return jax.lax.with_sharding_constraint(cuts, placed)

    if microbatches == 1:
        (total, count, gradients), rest, of_vectors = sums(rest, batch, key)
    else:
        nothing = jnp.float32(0), jnp.float32(0), optax.tree.zeros_like(params)
        each = jax.tree.map(cut, batch), jax.random.split(key, microbatches)
        ((total, count, gradients), rest), stacked = jax.lax.scan(
            add_microbatch, (nothing, rest), each
        )
        of_vectors = [each.swapaxes(0, 1).reshape(-1, *each.shape[2:]) for each in stacked]
    share = 1 / jnp.where(count > 0, count, 1)
    return total * share, optax.tree.scale(share, gradients), of_vectors, rest | trained

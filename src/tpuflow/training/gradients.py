"""A batch's mean loss and its gradient, in one pass or in several that add up to the same."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from tpuflow.engine.network import Network, Weights
from tpuflow.models.contracts import VECTORS, Arrays
from tpuflow.models.tasks.base import weighted_sum
from tpuflow.parallel import sharding


class Gradients(NamedTuple):
    dense: Weights  # of the mean loss
    vectors: list[jax.Array]  # of the summed loss, for what the batch took from each table


def mean_gradients(
    network: Network, weights: Weights, batch: Arrays, key: jax.Array, microbatches: int
) -> tuple[Arrays, Gradients, Weights]:
    """Return the means of the loss and the metrics, the gradients, and the changed weights.

    Sums are divided once, at the end, so every token weighs the same in any microbatch.
    """
    params = {name: weights[name] for name in network.trainable}
    tables = {name: weights[name] for name in network.tables}
    fixed = tables | {name: weights[name] for name in network.base}
    rest = {name: it for name, it in weights.items() if name not in params and name not in fixed}

    def summed_loss(
        params: Weights, vectors: Any, rest: Weights, microbatch: Arrays, key: jax.Array
    ) -> Any:
        model = network.bind(rest | params | fixed, key)
        microbatch = microbatch | {VECTORS: vectors}
        values, shares = network.task.losses(network.task.outputs(model, microbatch), microbatch)
        totals = {
            name: weighted_sum(each, shares).astype(jnp.float32) for name, each in values.items()
        }
        after = rest | network.weights_of(model.module)
        return totals["loss"], (totals, shares.sum(), {name: after[name] for name in rest})

    def sums(rest: Weights, microbatch: Arrays, key: jax.Array) -> tuple[Any, Weights, Any]:
        differentiate = jax.grad(summed_loss, (0, 1), has_aux=True)
        (gradients, of_vectors), (totals, count, rest) = differentiate(
            params, microbatch.get(VECTORS, []), rest, microbatch, key
        )
        placed = {name: network.shapes[name].sharding for name in gradients}
        return (
            (totals, count, jax.lax.with_sharding_constraint(gradients, placed)),
            rest,
            of_vectors,
        )

    def add_microbatch(carried: tuple[Any, Weights], scanned: tuple[Arrays, jax.Array]) -> Any:
        more, rest, of_vectors = sums(carried[1], *scanned)
        return (optax.tree.add(carried[0], more), rest), of_vectors

    def cut(array: jax.Array) -> jax.Array:
        """Every microbatch takes rows of every device, so no row moves."""
        cuts = array.reshape(-1, microbatches, *array.shape[1:]).swapaxes(0, 1)
        placed = sharding.activation_sharding(network.mesh, cuts.shape, (None, "batch"))
        return jax.lax.with_sharding_constraint(cuts, placed)

    if microbatches == 1:
        (totals, count, gradients), rest, of_vectors = sums(rest, batch, key)
    else:
        zeros = dict.fromkeys(("loss", *network.task.custom.logged), jnp.float32(0))
        nothing = zeros, jnp.float32(0), optax.tree.zeros_like(params)
        each = jax.tree.map(cut, batch), jax.random.split(key, microbatches)
        ((totals, count, gradients), rest), stacked = jax.lax.scan(
            add_microbatch, (nothing, rest), each
        )
        of_vectors = [each.swapaxes(0, 1).reshape(-1, *each.shape[2:]) for each in stacked]
    share = 1 / jnp.where(count > 0, count, 1)
    means, dense = optax.tree.scale(share, (totals, gradients))
    return means, Gradients(dense, of_vectors), rest | params | fixed

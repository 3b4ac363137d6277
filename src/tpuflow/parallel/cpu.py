"""Kernels for a single CPU device, in the layouts that XLA's CPU backend runs faster."""

import jax
import jax.numpy as jnp

from tpuflow.parallel.matmul import plain, to_float32, with_gradients


def _transposing_the_narrower(change: jax.Array, x: jax.Array) -> jax.Array:
    """The CPU's compiler would transpose `change`, and compute it all again while it does."""
    change, x = (array.reshape(-1, array.shape[-1]) for array in (change, x))
    settled = jax.lax.optimization_barrier
    if change.shape[1] <= x.shape[1]:
        return settled(settled(change).T) @ x
    return settled(settled(settled(x).T) @ change).T


def _repacking_the_smaller(x: jax.Array, weight: jax.Array) -> jax.Array:
    """The CPU's kernel copies its right operand, so for a few rows that is not the weight."""
    flat = x.reshape(-1, x.shape[-1])
    if 2 * len(flat) > len(weight):
        return plain(x, weight)
    settled = jax.lax.optimization_barrier
    return settled(weight @ settled(flat.T)).T.reshape(*x.shape[:-1], -1)


multiply = with_gradients(_repacking_the_smaller, jnp.matmul, _transposing_the_narrower)


def logits(hidden: jax.Array, table: jax.Array) -> jax.Array:
    return (multiply if hidden.dtype == jnp.float32 else to_float32)(hidden, table)

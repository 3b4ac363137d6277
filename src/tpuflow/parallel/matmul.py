"""Matmuls of activations, (rows, length, inputs), with a weight, (outputs, inputs)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Matmul = Callable[[jax.Array, jax.Array], jax.Array]


def plain(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum("rli,oi->rlo", x, weight)


def with_gradients(forward: Matmul, of_input: Matmul, of_weight: Matmul) -> Matmul:
    """Both take the result's gradient: `of_input` with the weight, and `of_weight` with `x`."""

    def backward(kept: tuple[jax.Array, jax.Array], change: jax.Array) -> Any:
        x, weight = kept
        return of_input(change, weight), of_weight(change, x)

    matmul = jax.custom_vjp(forward)
    matmul.defvjp(lambda x, weight: (forward(x, weight), (x, weight)), backward)
    return matmul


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


on_cpu = with_gradients(_repacking_the_smaller, jnp.matmul, _transposing_the_narrower)

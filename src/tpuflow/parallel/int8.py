"""The matmuls of `matmul.py` in int8, by Qwix. Each row of an operand has a scale of its own."""

import jax
import jax.numpy as jnp
import qwix

from tpuflow.parallel import matmul


def quantized(array: jax.Array) -> qwix.QArray:
    rows = range(array.ndim - 1)
    return qwix.quantize(array.astype(jnp.float32), jnp.int8, channelwise_axes=rows)


def with_stored(x: jax.Array, weight: qwix.QArray) -> jax.Array:
    """For inference, where the weight alone is int8. Scaling the result spares a scaled copy."""
    sums = matmul.plain(x, weight.qvalue.astype(x.dtype))
    return (sums * weight.scale[:, 0]).astype(x.dtype)


def _both(x: jax.Array, weight: jax.Array) -> jax.Array:
    contracted = ((2,), (1,)), ((), ())
    return qwix.dot_general(quantized(x), quantized(weight), contracted).astype(x.dtype)


# The weight's gradient sums over every token of a batch, which is too many for one scale.
in_training = matmul.with_gradients(
    _both,
    lambda change, weight: _both(change, weight.T),
    lambda change, x: jnp.einsum("rlo,rli->oi", change, x),
)

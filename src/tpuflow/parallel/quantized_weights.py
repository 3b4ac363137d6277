"""Frozen weights, (outputs, inputs), that are held in int8 or int4 and widened as they are used."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import qwix

from tpuflow.parallel import int8

KINDS = ("int8", "int4")
INT4_BLOCK = 32  # inputs that share a scale. In int8, a whole row does


def quantized(weight: jax.Array, kind: str) -> tuple[jax.Array, jax.Array]:
    """Return the values and their scales. Two of int4 share a byte, on every platform."""
    if kind == "int8":
        found = int8.quantized(weight)
        return found.qvalue, found.scale
    weight, blocks = weight.astype(jnp.float32), {1: math.gcd(weight.shape[1], INT4_BLOCK)}
    found = qwix.quantize(weight, jnp.int4, channelwise_axes=[0], tiled_axes=blocks)
    nibbles = (found.qvalue.astype(jnp.int8) + 8).astype(jnp.uint8).reshape(len(weight), -1, 2)
    return nibbles[..., 0] | nibbles[..., 1] << 4, found.scale


def dequantized(values: Any, scales: Any) -> jax.Array:
    """In float32. Layers may be stacked."""
    if values.dtype == jnp.uint8:
        nibbles = jnp.stack([values & 15, values >> 4], -1).reshape(*values.shape[:-1], -1)
        values = nibbles.astype(jnp.int8) - 8
    return qwix.dequantize(qwix.QArray(jnp.asarray(values), jnp.asarray(scales)))

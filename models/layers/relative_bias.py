"""T5's and MPNet's bias on attention's scores, by how far apart two tokens are."""

import math

import jax
import jax.numpy as jnp
import numpy as np


def relative_bias(
    table: jax.Array, queries: jax.Array, keys: int, farthest: int, is_causal: bool
) -> jax.Array:
    """`table` is (buckets, heads), and `queries` are places. Return (1, heads, queries, keys)."""
    ahead, count = jnp.arange(keys) - queries[:, None], len(table)
    if is_causal:
        side, distance = jnp.int32(0), jnp.maximum(-ahead, 0)
    else:
        count //= 2
        side, distance = count * (ahead > 0), jnp.abs(ahead)
    buckets = _buckets(count, farthest)
    chosen = side + jnp.asarray(buckets)[jnp.minimum(distance, len(buckets) - 1)]
    chosen = jax.nn.one_hot(chosen, len(table))
    return jnp.einsum("qkb,bh->hqk", chosen, table, precision="highest")[None]


def _buckets(count: int, farthest: int) -> np.ndarray:
    """For each distance. Half of the buckets hold one each, and the rest grow geometrically."""
    exact, distances = count // 2, np.arange(farthest + 1, dtype=np.float32)
    # In float32, as the published weights were trained: some distances lie on a border.
    growth = np.log(np.maximum(distances, 1) / exact) / np.float32(
        math.log(max(2, farthest / exact))
    )
    far = np.minimum(exact + (growth * (count - exact)).astype(np.int32), count - 1)
    return np.where(distances < exact, distances, far).astype(np.int32)

"""A logit for each pair of tokens: their states are joined, and the map is then convolved."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpuflow.models.runtime import Runtime

MAX_SEPARATION = 64  # beyond it, pairs are alike
DILATIONS = (1, 2, 4)
FIRST_LOGIT = -3.5  # few pairs are in contact


class PairBlock(nnx.Module):
    def __init__(self, width: int, dilation: int, *, dtype: Any, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(width, dtype=dtype, rngs=rngs)
        self.convolution = nnx.Conv(
            width, width, (3, 3), kernel_dilation=dilation, dtype=dtype, rngs=rngs
        )

    def __call__(self, pairs: jax.Array, is_real: jax.Array) -> jax.Array:
        return pairs + self.convolution(is_real * nnx.relu(self.norm(pairs)))


class PairHead(nnx.Module):
    def __init__(self, inputs: int, width: int, depth: int, *, dtype: Any, rngs: nnx.Rngs) -> None:
        self.ends = nnx.Linear(inputs, 3 * width, dtype=dtype, rngs=rngs)
        self.separations = nnx.Linear(MAX_SEPARATION + 1, width, dtype=dtype, rngs=rngs)
        self.blocks = nnx.List(
            [
                PairBlock(width, DILATIONS[n % len(DILATIONS)], dtype=dtype, rngs=rngs)
                for n in range(depth)
            ]
        )
        self.norm = nnx.LayerNorm(width, dtype=dtype, rngs=rngs)
        start = nnx.initializers.constant(FIRST_LOGIT)
        self.out = nnx.Linear(width, 1, bias_init=start, dtype=dtype, rngs=rngs)

    def __call__(self, states: jax.Array, is_real: jax.Array, runtime: Runtime) -> jax.Array:
        """Return (rows, length, length), the same on both sides of the diagonal."""
        added, left, right = jnp.split(self.ends(states), 3, -1)
        places = jnp.arange(states.shape[1])
        apart = jnp.minimum(jnp.abs(places[:, None] - places), MAX_SEPARATION)
        pairs = added[:, :, None] + added[:, None] + left[:, :, None] * right[:, None]
        pairs += self.separations(4 * jax.nn.one_hot(apart, MAX_SEPARATION + 1))
        both = (is_real[:, :, None] & is_real[:, None])[..., None]
        for block in self.blocks:
            pairs = runtime.rematerialized(PairBlock.__call__, nnx.remat)(block, pairs, both)
        logits = self.out(self.norm(pairs))[..., 0].astype(jnp.float32)
        return (logits + logits.swapaxes(1, 2)) / 2

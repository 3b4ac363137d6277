"""The encoder block that transformer models share. Its weights name their logical axes."""

from typing import Any

import jax
from flax import nnx

LAYER_NORM_EPSILON = 1e-6


def dense(
    inputs: int, outputs: int, axes: tuple[str | None, str | None], dtype: Any, rngs: nnx.Rngs
) -> nnx.Linear:
    return nnx.Linear(
        inputs,
        outputs,
        dtype=dtype,
        kernel_init=nnx.initializers.xavier_uniform(),
        kernel_metadata={"axes": axes},
        rngs=rngs,
    )


def layer_norm(width: int, dtype: Any, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=LAYER_NORM_EPSILON, dtype=dtype, rngs=rngs)


class Attention(nnx.Module):
    def __init__(self, width: int, heads: int, *, dtype: Any, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.query = dense(width, width, ("embed", "heads"), dtype, rngs)
        self.key = dense(width, width, ("embed", "heads"), dtype, rngs)
        self.value = dense(width, width, ("embed", "heads"), dtype, rngs)
        self.out = dense(width, width, ("heads", "embed"), dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        query, key, value = (
            project(x).reshape(*x.shape[:2], self.heads, -1)
            for project in (self.query, self.key, self.value)
        )
        return self.out(jax.nn.dot_product_attention(query, key, value).reshape(x.shape))


class EncoderBlock(nnx.Module):
    def __init__(
        self, width: int, heads: int, hidden: int, dropout: float, *, dtype: Any, rngs: nnx.Rngs
    ) -> None:
        self.attention_norm = layer_norm(width, dtype, rngs)
        self.attention = Attention(width, heads, dtype=dtype, rngs=rngs)
        self.mlp_norm = layer_norm(width, dtype, rngs)
        self.up = dense(width, hidden, ("embed", "mlp"), dtype, rngs)
        self.down = dense(hidden, width, ("mlp", "embed"), dtype, rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        hidden = nnx.gelu(self.up(self.mlp_norm(x)), approximate=False)
        return x + self.dropout(self.down(hidden))

"""A decoder-only transformer of Llama's kind. The layers' weights are stacked, and scanned."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpuflow.models.contracts import Arrays, Signature
from tpuflow.models.decoder import config
from tpuflow.models.decoder.config import DecoderConfig
from tpuflow.models.layers import rope, transformer
from tpuflow.models.layers.logits import Logits
from tpuflow.models.layers.transformer import Layer, normal
from tpuflow.models.runtime import Runtime
from tpuflow.parallel import paged_attention
from tpuflow.parallel.paged_attention import KVCache

DEVIATION = 0.02


class Decoder(nnx.Module):
    Config = DecoderConfig
    uses_runtime = True
    SIZES = config.SIZES

    def __init__(
        self,
        config: DecoderConfig,
        signature: Signature,
        *,
        dtype: Any,
        runtime: Runtime,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.dtype, self.runtime = config, dtype, runtime
        shape = config.vocabulary, config.width
        self.embed = nnx.Param(normal(rngs, shape, DEVIATION), axes=("vocab", "embed"))
        if not config.tied:
            self.head = nnx.Param(normal(rngs, shape, DEVIATION), axes=("vocab", "embed"))
        self.norm = nnx.Param(jnp.ones(config.width))
        self.layers = config.block.stack(config.depth, rngs, lambda *_: DEVIATION)
        self.dropout = transformer.Dropout(0, rngs=rngs)  # for the keys of LoRA's

    def __call__(self, tokens: jax.Array, segments: jax.Array) -> Logits:
        """`tokens` and `segments` are (rows, length). Each segment is a document of its own."""

        def attend(cache: None, depth: jax.Array, *heads: jax.Array) -> tuple[jax.Array, None]:
            return self.runtime.attend(*heads, segments, self.config.window), None

        return self._run(tokens, transformer.positions_in(segments), attend)[0]

    def embedding(self, tokens: jax.Array, segments: jax.Array) -> jax.Array:
        """The mean of the last layer's output over a row's tokens."""
        return transformer.mean_over(self(tokens, segments).hidden, segments)

    def paged_step(
        self, tokens: jax.Array, starts: jax.Array, tables: jax.Array, cache: KVCache
    ) -> tuple[Logits, KVCache]:
        """Read the next token of each row, or in prefill its next page."""
        mesh, paging = self.runtime.mesh, self.runtime.kernels.paging
        assert mesh
        attend = functools.partial(
            paged_attention.attend, mesh, paging, self.config.window, starts, tables
        )
        return self._run(tokens, starts[:, None] + jnp.arange(tokens.shape[1]), attend, cache)

    def _run(
        self, tokens: jax.Array, positions: jax.Array, attend: Callable[..., Any], cache: Any = None
    ) -> tuple[Logits, Any]:
        """The cache goes whole through the layers, so that `attend` changes it in place."""
        config, runtime = self.config, self.runtime
        assert config.head_size
        cos, sin = rope.rotation(
            positions, config.head_size, config.rope_theta, config.rope_scaling
        )

        def layer(carried: tuple[jax.Array, Any], scanned: tuple[Arrays, jax.Array, Any]) -> Any:
            (x, cache), (weights, depth, key), rotation = carried, scanned, (cos, sin)
            if config.no_rope_every:
                rotates = (depth + 1) % config.no_rope_every != 0
                rotation = jnp.where(rotates, cos, 1), jnp.where(rotates, sin, 0)
            parts = Layer(config.block, runtime, weights, key)
            x, cache = parts.attention(x, functools.partial(attend, cache, depth), rotation)
            return (parts.mlp(x), cache), None

        x = runtime.constrain(self.embed[...][tokens].astype(self.dtype), "batch")
        keys = self.dropout.keys(config.depth, config.lora)
        each = transformer.values_of(self.layers), jnp.arange(config.depth), keys
        (x, cache), _ = jax.lax.scan(runtime.rematerialized(layer), (x, cache), each)
        table = self.embed if config.tied else self.head
        hidden = transformer.norm(x, self.norm[...], config.norm_epsilon)
        return Logits(hidden, table[...], runtime, is_frozen=bool(config.lora)), cache

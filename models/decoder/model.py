"""A decoder-only transformer of Llama's kind. The layers' weights are stacked, and scanned."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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
from tpuflow.parallel import attention

DEVIATION = 0.02


class KVCache(NamedTuple):
    keys: jax.Array  # (layers, rows, heads, places, size)
    values: jax.Array
    padding: jax.Array  # places before each row's first token
    filled: jax.Array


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
        return self._read(tokens, segments, keeps=False)[0]

    def embedding(self, tokens: jax.Array, segments: jax.Array) -> jax.Array:
        """The mean of the last layer's output over a row's tokens."""
        return transformer.mean_over(self(tokens, segments).hidden, segments)

    def prefill(
        self, tokens: jax.Array, segments: jax.Array, max_new_tokens: int
    ) -> tuple[jax.Array, KVCache]:
        """Read prompts that are padded on the left.

        Return the logits of the next token, and the cache to go on with.
        """
        logits, kept = self._read(tokens, segments, keeps=True)
        keys, values = (
            jnp.pad(k.swapaxes(2, 3), ((0, 0),) * 3 + ((0, max_new_tokens), (0, 0))) for k in kept
        )
        cache = KVCache(keys, values, (segments == 0).sum(1), jnp.int32(segments.shape[1]))
        return dataclasses.replace(logits, hidden=logits.hidden[:, -1:]).whole()[:, 0], cache

    def decode_step(self, tokens: jax.Array, cache: KVCache) -> tuple[jax.Array, KVCache]:
        """Read one more token in each row."""
        places = jnp.arange(cache.keys.shape[3])
        earliest = jnp.maximum(
            cache.padding, cache.filled + 1 - (self.config.window or len(places))
        )
        visible = (places >= earliest[:, None]) & (places < cache.filled)

        def attend(depth: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array) -> Any:
            earlier = cache.keys[depth], cache.values[depth]
            return attention.decode_attention(query, key, value, *earlier, visible), (key, value)

        positions = (cache.filled - cache.padding)[:, None]
        logits, added = self._run(tokens[:, None], positions, attend)
        keys, values = (
            self.runtime.constrain(
                jax.lax.dynamic_update_slice_in_dim(old, new.swapaxes(2, 3), cache.filled, 3),
                None,
                "batch",
            )
            for old, new in zip(cache[:2], added, strict=True)
        )
        return logits.whole()[:, 0], KVCache(keys, values, cache.padding, cache.filled + 1)

    def _read(self, tokens: jax.Array, segments: jax.Array, keeps: bool) -> tuple[Logits, Any]:
        def attend(depth: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array) -> Any:
            mixed = self.runtime.attend(query, key, value, segments, self.config.window)
            return mixed, (key, value) if keeps else None

        is_real = segments > 0 if keeps else None
        return self._run(tokens, transformer.positions_in(segments), attend, is_real)

    def _run(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        attend: Callable[..., Any],
        is_real: jax.Array | None = None,
    ) -> tuple[Logits, Any]:
        """`attend` gives its result, and something to stack."""
        config, runtime = self.config, self.runtime
        assert config.head_size
        cos, sin = rope.rotation(
            positions, config.head_size, config.rope_theta, config.rope_scaling
        )

        def layer(x: jax.Array, scanned: tuple[Arrays, jax.Array, Any]) -> Any:
            (weights, depth, key), rotation = scanned, (cos, sin)
            if config.no_rope_every:
                rotates = (depth + 1) % config.no_rope_every != 0
                rotation = jnp.where(rotates, cos, 1), jnp.where(rotates, sin, 0)
            parts = Layer(config.block, runtime, weights, key)
            x, kept = parts.attention(x, functools.partial(attend, depth), rotation)
            if is_real is not None:
                return runtime.kernels.per_token(parts.mlp, x, is_real), kept
            return parts.mlp(x), kept

        x = runtime.constrain(self.embed[...][tokens].astype(self.dtype), "batch")
        keys = self.dropout.keys(config.depth, config.lora)
        each = transformer.values_of(self.layers), jnp.arange(config.depth), keys
        x, kept = jax.lax.scan(runtime.rematerialized(layer), x, each)
        table = self.embed if config.tied else self.head
        hidden = transformer.norm(x, self.norm[...], config.norm_epsilon)
        return Logits(hidden, table[...], runtime, is_frozen=bool(config.lora)), kept

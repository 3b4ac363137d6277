"""A decoder-only transformer of Llama's kind. The layers' weights are stacked, and scanned."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from tpuflow.models import decoder_config, rope, transformer
from tpuflow.models.contracts import Arrays, Signature
from tpuflow.models.decoder_config import DecoderConfig
from tpuflow.models.logits import Logits
from tpuflow.models.runtime import Runtime
from tpuflow.models.transformer import LORA_IN, LORA_OUT, Frozen, Layer, normal

DEVIATION = 0.02


class Cache(NamedTuple):
    keys: jax.Array  # (layers, rows, places, heads, size)
    values: jax.Array
    padding: jax.Array  # places before each row's first token
    filled: jax.Array


class Decoder(nnx.Module):
    Config = DecoderConfig
    SIZES = decoder_config.SIZES

    def __init__(
        self, config: DecoderConfig, signature: Signature, *, dtype: Any, rngs: nnx.Rngs
    ) -> None:
        self.config, self.dtype, self.runtime = config, dtype, Runtime()
        base, shape = Frozen if config.lora_rank else nnx.Param, (config.vocabulary, config.width)
        self.embed = base(normal(rngs, shape, DEVIATION), axes=("vocab", "embed"))
        if not config.tied:
            self.head = base(normal(rngs, shape, DEVIATION), axes=("vocab", "embed"))
        self.norm = base(jnp.ones(config.width))
        self.layers = config.block.stack(config.depth, rngs, lambda *_: DEVIATION)

    def __call__(self, inputs: Arrays) -> Logits:
        """`tokens` and `segments` are (rows, length). Each segment is a document of its own."""
        return self._read(inputs, keeps=False)[0]

    def embedding(self, inputs: Arrays) -> jax.Array:
        """The mean of the last layer's output over a row's tokens."""
        return transformer.mean_over(self(inputs).hidden, inputs["segments"])

    def begin(self, inputs: Arrays, more: int) -> tuple[jax.Array, Cache]:
        """Read prompts that are padded on the left, and leave room for `more` tokens.

        Return the logits of the next token, and the cache to go on with.
        """
        logits, kept = self._read(inputs, keeps=True)
        keys, values = (jnp.pad(k, ((0, 0), (0, 0), (0, more), (0, 0), (0, 0))) for k in kept)
        segments = inputs["segments"]
        cache = Cache(keys, values, (segments == 0).sum(1), jnp.int32(segments.shape[1]))
        return dataclasses.replace(logits, hidden=logits.hidden[:, -1:]).whole()[:, 0], cache

    def go_on(self, tokens: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        """Read one more token in each row."""
        places = jnp.arange(cache.keys.shape[2])
        earliest = jnp.maximum(
            cache.padding, cache.filled + 1 - (self.config.window or len(places))
        )
        visible = ((places >= earliest[:, None]) & (places <= cache.filled))[:, None, None]

        def attend(held: Any, depth: jax.Array, query: jax.Array, *new: jax.Array) -> Any:
            held = transformer.remembered(self.runtime, held, new, depth, cache.filled)
            keys, values = (array[depth] for array in held)
            return jax.nn.dot_product_attention(query, keys, values, mask=visible), (held, None)

        positions = (cache.filled - cache.padding)[:, None]
        logits, held, _ = self._run(tokens[:, None], positions, attend, cache[:2])
        return logits.whole()[:, 0], Cache(held[0], held[1], cache.padding, cache.filled + 1)

    def _read(self, inputs: Arrays, keeps: bool) -> tuple[Logits, Any]:
        segments = inputs["segments"]

        def attend(
            held: None, depth: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array
        ) -> Any:
            mixed = self.runtime.attend(query, key, value, segments, self.config.window)
            return mixed, (None, (key, value) if keeps else None)

        logits, _, kept = self._run(
            inputs["tokens"], transformer.positions_in(segments), attend, None
        )
        return logits, kept

    def _run(
        self, tokens: jax.Array, positions: jax.Array, attend: Callable[..., Any], held: Any
    ) -> tuple[Logits, Any, Any]:
        """`attend` gives its result, what is `held` for the next layer, and what to stack."""
        config, runtime = self.config, self.runtime
        assert config.head_size
        cos, sin = rope.rotation(
            positions, config.head_size, config.rope_theta, config.rope_scaling
        )

        def layer(carried: tuple[jax.Array, Any], own: tuple[Arrays, jax.Array]) -> Any:
            (x, held), (weights, depth), rotation = carried, own, (cos, sin)
            if config.no_rope_every:
                rotates = (depth + 1) % config.no_rope_every != 0
                rotation = jnp.where(rotates, cos, 1), jnp.where(rotates, sin, 0)
            parts = Layer(config.block, runtime, weights)
            x, (held, kept) = parts.attention(x, functools.partial(attend, held, depth), rotation)
            return (parts.mlp(x), held), kept

        x = runtime.place(self.embed[...][tokens].astype(self.dtype), "batch")
        each = transformer.values_of(self.layers), jnp.arange(config.depth)
        (x, held), kept = jax.lax.scan(runtime.recomputed(layer), (x, held), each)
        table = self.embed if config.tied else self.head
        hidden = transformer.norm(x, self.norm[...], config.norm_epsilon)
        return Logits(hidden, table[...], runtime), held, kept

    @staticmethod
    def merged(config: DecoderConfig, name: str, weights: Mapping[str, Any]) -> Any:
        """Return a weight, or some layers of it, with what LoRA has learnt added in."""
        if name + LORA_IN not in weights:
            return weights[name]
        change = (config.lora_scale * weights[name + LORA_OUT]) @ weights[name + LORA_IN]
        return weights[name] + change

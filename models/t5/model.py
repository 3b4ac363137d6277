"""T5 (Raffel et al., 2020): an encoder, and a decoder with cross-attention."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pydantic import Field

from tpuflow.config.settings import Count, Positive, Share
from tpuflow.models.contracts import Signature
from tpuflow.models.layers import transformer
from tpuflow.models.layers.logits import Logits
from tpuflow.models.layers.lora import LoraConfig
from tpuflow.models.layers.relative_bias import relative_bias
from tpuflow.models.layers.transformer import Activation, Block, Layer, Matrix, normal
from tpuflow.models.runtime import Runtime
from tpuflow.parallel.attention import visible

Depth = Annotated[int, Field(ge=1, le=1024)]
# T5 adds a bias to the scores, which no flash kernel here takes, and does not scale them.
_attention = functools.partial(jax.nn.dot_product_attention, scale=1)


class T5Config(LoraConfig):
    width: Count = 128
    depth: Depth = 2
    decoder_depth: Depth | None = None
    heads: Count = 4
    head_size: Count | None = None
    hidden: Count | None = None
    vocabulary: Count | None = None
    max_length: Count = 4096  # its attention holds every score, so memory sets this
    activation: Activation = "relu"
    gated: bool = False
    tied: bool = True
    norm_epsilon: Positive = 1e-6
    buckets: Annotated[int, Field(ge=4, le=4096)] = 32
    max_distance: Annotated[int, Field(ge=4, le=2**20)] = 128
    start_token: Annotated[int, Field(ge=0)] = 0
    dropout: Share = 0.0

    def fit(self, signature: Signature) -> Self:
        size = self.head_size or transformer.head_size_of(
            self.width, self.heads, ", or set head_size"
        )
        return self.model_copy(
            update={
                "decoder_depth": self.decoder_depth or self.depth,
                "head_size": size,
                "hidden": self.hidden or 4 * self.width,
                "vocabulary": transformer.vocabulary_for(
                    signature, self.vocabulary, self.max_length
                ),
            }
        )

    def block(self, has_cross_attention: bool) -> Block:
        shared = {"width", "heads", "head_size", "hidden", "activation", "gated", "dropout"}
        options = self.model_dump(include=shared)
        return Block(
            **options,
            kv_heads=self.heads,
            epsilon=self.norm_epsilon,
            has_cross_attention=has_cross_attention,
            lora=self.lora,
        )


class Stack(nnx.Module):
    def __init__(self, config: T5Config, has_cross_attention: bool, rngs: nnx.Rngs) -> None:
        self.config, self.block = config, config.block(has_cross_attention)
        self.depth = (has_cross_attention and config.decoder_depth) or config.depth

        def deviation(name: str, matrix: Matrix) -> float:
            return (matrix.shape[1] * (self.block.head_size if "query" in name else 1)) ** -0.5

        self.layers = self.block.stack(self.depth, rngs, deviation)
        self.distances = nnx.Param(jnp.asarray(_first_biases(config, has_cross_attention)))
        self.norm = nnx.Param(jnp.ones(config.width))
        self.dropout = transformer.Dropout(config.dropout, rngs=rngs)

    def bias(self, queries: jax.Array, keys: int) -> jax.Array:
        is_causal, farthest = self.block.has_cross_attention, self.config.max_distance
        return relative_bias(self.distances[...], queries, keys, farthest, is_causal)

    def run(
        self, x: jax.Array, runtime: Runtime, layer: Callable[..., Any], held: Any = None
    ) -> tuple[jax.Array, Any]:
        """`layer` takes a `Layer`, its number, `x` and what is `held`, and gives the last two."""

        def step(carried: Any, scanned: Any) -> Any:
            return layer(Layer(self.block, runtime, *scanned[1:]), scanned[0], *carried), None

        weights = transformer.values_of(self.layers)
        each = jnp.arange(self.depth), weights, self.dropout.keys(self.depth, self.block.lora)
        first = runtime.constrain(self.dropout(x), "batch"), held
        (x, held), _ = jax.lax.scan(runtime.rematerialized(step), first, each)
        return self.dropout(transformer.norm(x, self.norm[...], self.block.epsilon)), held


class KVCache(NamedTuple):
    written: tuple[jax.Array, ...]  # keys and values, each (layers, rows, places, heads, size)
    read: tuple[jax.Array, ...]  # those of the encoder's output
    is_real: jax.Array  # for each of its tokens
    filled: jax.Array


class T5(nnx.Module):
    Config = T5Config
    uses_runtime = True
    SIZES: ClassVar[dict[str, dict[str, Any]]] = {
        "tiny": {},
        "small": {"width": 512, "depth": 6, "heads": 8},
        "base": {"width": 768, "depth": 12, "heads": 12},
        "large": {"width": 1024, "depth": 24, "heads": 16},
    }

    def __init__(
        self,
        config: T5Config,
        signature: Signature,
        *,
        dtype: Any,
        runtime: Runtime,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.dtype, self.runtime = config, dtype, runtime
        shape, axes = (config.vocabulary, config.width), ("vocab", "embed")
        self.embed = nnx.Param(normal(rngs, shape, 1), axes=axes)
        if not config.tied:
            self.unembed = nnx.Param(normal(rngs, shape, config.width**-0.5), axes=axes)
        self.encoder, self.decoder = Stack(config, False, rngs), Stack(config, True, rngs)

    def __call__(
        self, tokens: jax.Array, segments: jax.Array, targets: jax.Array, target_segments: jax.Array
    ) -> Logits:
        """A segment of `targets` answers the segment of `tokens` that has its number."""
        memory = self._encode(tokens, segments)
        is_first = transformer.positions_in(target_segments) == 0
        tokens = jnp.where(is_first, self.config.start_token, jnp.roll(targets, 1, 1))
        attend = _within(self.decoder, target_segments)
        answers = (target_segments[:, :, None] == segments[:, None])[:, None]

        def layer(parts: Layer, _: jax.Array, x: jax.Array, held: None) -> Any:
            x, read = parts.attention(x, attend)[0], _read(parts, memory)
            return parts.mlp(
                parts.cross_attention(x, lambda q: _attention(q, *read, mask=answers))
            ), None

        return self._logits(self.decoder.run(self._embedded(tokens), self.runtime, layer)[0])

    def embedding(self, tokens: jax.Array, segments: jax.Array) -> jax.Array:
        """The mean of the encoder's output over a row's tokens."""
        return transformer.mean_over(self._encode(tokens, segments), segments)

    def prefill(
        self, tokens: jax.Array, segments: jax.Array, max_new_tokens: int
    ) -> tuple[jax.Array, KVCache]:
        """Return the logits of the first token, and the cache to go on with."""
        memory, block = self._encode(tokens, segments), self.decoder.block
        weights = transformer.values_of(self.decoder.layers)
        read = jax.lax.map(
            lambda layer_weights: _read(Layer(block, self.runtime, layer_weights), memory), weights
        )
        empty = jnp.zeros((*read[0].shape[:2], max_new_tokens, *read[0].shape[3:]), self.dtype)
        cache = KVCache((empty, empty), read, segments > 0, jnp.int32(0))
        return self.decode_step(jnp.full(len(memory), self.config.start_token), cache)

    def decode_step(self, tokens: jax.Array, cache: KVCache) -> tuple[jax.Array, KVCache]:
        room = cache.written[0].shape[2]
        bias = self.decoder.bias(cache.filled[None], room)
        is_written = (jnp.arange(room) <= cache.filled)[None, None, None]

        def layer(parts: Layer, depth: jax.Array, x: jax.Array, held: Any) -> Any:
            def attend(query: jax.Array, *new: jax.Array) -> Any:
                written = _remembered(self.runtime, held, new, depth, cache.filled)
                return _attention(query, *(w[depth] for w in written), bias, is_written), written

            def attend_to_encoder(query: jax.Array) -> jax.Array:
                return _attention(
                    query, *(r[depth] for r in cache.read), mask=cache.is_real[:, None, None]
                )

            x, held = parts.attention(x, attend)
            return parts.mlp(parts.cross_attention(x, attend_to_encoder)), held

        x = self._embedded(tokens[:, None])
        hidden, written = self.decoder.run(x, self.runtime, layer, cache.written)
        return self._logits(hidden).whole()[:, 0], cache._replace(
            written=written, filled=cache.filled + 1
        )

    def _encode(self, tokens: jax.Array, segments: jax.Array) -> jax.Array:
        attend = _within(self.encoder, segments)

        def layer(parts: Layer, _: jax.Array, x: jax.Array, held: None) -> Any:
            return parts.mlp(parts.attention(x, attend)[0]), None

        return self.encoder.run(self._embedded(tokens), self.runtime, layer)[0]

    def _embedded(self, tokens: jax.Array) -> jax.Array:
        return self.embed[...][tokens].astype(self.dtype)

    def _logits(self, hidden: jax.Array) -> Logits:
        config = self.config
        hidden, table = (
            (hidden * config.width**-0.5, self.embed) if config.tied else (hidden, self.unembed)
        )
        return Logits(hidden, table[...], self.runtime, is_frozen=bool(config.lora))


def _within(stack: Stack, segments: jax.Array) -> Callable[..., Any]:
    bias = stack.bias(jnp.arange(segments.shape[1]), segments.shape[1])
    mask = visible(segments, None, causal=stack.block.has_cross_attention)
    return lambda *heads: (_attention(*heads, bias, mask), None)


def _remembered(
    runtime: Runtime, cache: Any, new: Any, depth: jax.Array, place: jax.Array
) -> tuple[jax.Array, ...]:
    """Add a token's key and value. The cache goes whole through the layers, to change in place."""
    changed = [
        jax.lax.dynamic_update_slice(old, one[None], (depth, 0, place, 0, 0))
        for old, one in zip(cache, new, strict=True)
    ]
    return tuple(runtime.constrain(array, None, "batch", None, "heads") for array in changed)


def _read(parts: Layer, memory: jax.Array) -> tuple[jax.Array, ...]:
    return parts.heads(memory, "cross_key"), parts.heads(memory, "cross_value")


def _first_biases(config: T5Config, is_causal: bool) -> np.ndarray:
    """Heads start with reaches from near to far, and in the encoder each looks one way.

    From random biases, a new model takes many times as long to learn the order of its tokens.
    """
    side, distance = np.divmod(
        np.arange(config.buckets)[:, None], config.buckets // (2 - is_causal)
    )
    heads = np.arange(config.heads)
    slopes = 2.0 ** (1 - 8 * (heads if is_causal else heads // 2 * 2) / config.heads)
    is_averted = (distance == 0) | (side != heads % 2) if not is_causal else False
    return (-slopes * distance - 4 * is_averted).astype(np.float32)

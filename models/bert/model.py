"""An encoder of text or of proteins: BERT (Devlin et al., 2019), or with the layout of ESM-2."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import Field

from tpuflow.config.settings import Count, Positive, Share
from tpuflow.core.errors import InputError
from tpuflow.models.contracts import Signature
from tpuflow.models.layers import rope, transformer
from tpuflow.models.layers.logits import Logits
from tpuflow.models.layers.lora import LoraConfig
from tpuflow.models.layers.pair_head import PairHead
from tpuflow.models.layers.relative_bias import relative_bias
from tpuflow.models.layers.transformer import Activation, Block, Layer, normal
from tpuflow.models.runtime import Runtime
from tpuflow.parallel.attention import visible

DEVIATION = 0.02
ROPE_THETA = 10_000
MPNET_BUCKETS, MPNET_DISTANCE = 32, 128


class BertConfig(LoraConfig):
    width: Count = 128
    depth: Annotated[int, Field(ge=1, le=1024)] = 2
    heads: Count = 4
    hidden: Count | None = None
    vocabulary: Count | None = None
    max_length: Count | None = None
    # `original` has learnt positions and post-norm. `rotary` has RoPE and pre-norm.
    layout: Literal["rotary", "original"] = "rotary"
    activation: Activation = "gelu"
    norm_epsilon: Positive = 1e-5
    dropout: Share = 0.0
    text_kinds: Annotated[int, Field(ge=0, le=4096)] = 2
    family: Literal["bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet"] = "bert"
    first_position: Annotated[int, Field(ge=0, le=4096)] = 0  # RoBERTa's come after its padding's
    pair_width: Count = 32
    pair_depth: Annotated[int, Field(ge=0, le=256)] = 4
    headless: bool = False  # as published for embeddings alone
    # How a published model makes an embedding, or why that cannot be done here.
    pooling: Literal["mean", "cls", "max"] = "mean"
    normalize: bool = False
    embedded_length: Count | None = None  # at which it cuts a text
    unpooled: str = ""

    def fit(self, signature: Signature) -> Self:
        if transformer.head_size_of(self.width, self.heads) % 2 and self.layout == "rotary":
            raise InputError(
                "model.options.heads: leaves each an odd size, and RoPE needs it even."
            )
        learnt = max(512, signature.length) if self.layout == "original" else None
        return self.model_copy(
            update={
                "hidden": self.hidden or 4 * self.width,
                "vocabulary": transformer.vocabulary_for(
                    signature, self.vocabulary, self.max_length
                ),
                "max_length": self.max_length or learnt,
            }
        )

    @property
    def block(self) -> Block:
        assert self.hidden
        return Block(
            *(self.width, self.heads, self.heads, self.width // self.heads, self.hidden),
            epsilon=self.norm_epsilon,
            activation=self.activation,
            gated=False,
            centred=True,
            norm_first=self.layout == "rotary",
            qkv_bias=True,
            out_bias=True,
            mlp_bias=True,
            dropout=self.dropout,
            lora=self.lora,
        )


class TokenHead(nnx.Module):
    def __init__(self, config: BertConfig, *, dtype: Any, rngs: nnx.Rngs) -> None:
        self.dense = nnx.Linear(config.width, config.width, dtype=dtype, rngs=rngs)
        self.norm = nnx.LayerNorm(config.width, epsilon=config.norm_epsilon, dtype=dtype, rngs=rngs)
        self.token_bias = nnx.Param(jnp.zeros(config.vocabulary))


_ORIGINAL = {"layout": "original", "norm_epsilon": 1e-12, "dropout": 0.1}


class Bert(nnx.Module):
    Config = BertConfig
    uses_runtime = True
    SIZES: ClassVar[dict[str, dict[str, Any]]] = {
        "tiny": {},
        "mini": {"width": 256, "depth": 4},
        "small": {"width": 480, "depth": 12, "heads": 20},
        "base": {"width": 768, "depth": 12, "heads": 12, **_ORIGINAL},
        "large": {"width": 1024, "depth": 24, "heads": 16, **_ORIGINAL},
        "xl": {"width": 1280, "depth": 33, "heads": 20},
    }

    def __init__(
        self,
        config: BertConfig,
        signature: Signature,
        *,
        dtype: Any,
        runtime: Runtime,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.dtype, self.runtime, self.per = config, dtype, runtime, signature.per
        width, layer = config.width, {"dtype": dtype, "rngs": rngs}
        self.embed = nnx.Param(
            normal(rngs, (config.vocabulary, width), DEVIATION), axes=("vocab", "embed")
        )
        if config.text_kinds:
            self.kinds = nnx.Param(jnp.zeros((config.text_kinds, width)))
        if config.layout == "original":
            places = config.first_position + (config.max_length or 0)
            self.positions = nnx.Param(normal(rngs, (places, width), DEVIATION))
        if config.family == "mpnet":
            self.distances = nnx.Param(jnp.zeros((MPNET_BUCKETS, config.heads)))
        self.norm = nnx.LayerNorm(width, epsilon=config.norm_epsilon, **layer)
        self.layers = config.block.stack(config.depth, rngs, lambda *_: DEVIATION)
        self.dropout = transformer.Dropout(config.dropout, rngs=rngs)
        self.head: Any
        if self.per == "row":
            self.pooler = nnx.Linear(width, width, **layer)
            self.head = nnx.Linear(width, signature.outputs, **layer)
        elif self.per == "pair":
            self.head = PairHead(width, config.pair_width, config.pair_depth, **layer)
        elif not config.headless:
            self.head = TokenHead(config, **layer)

    def __call__(
        self, tokens: jax.Array, segments: jax.Array, kinds: jax.Array | None = None
    ) -> Any:
        if self.per == "row":
            return self.head(self.dropout(self.embedding(tokens, segments, kinds)))
        hidden = self.encode(tokens, segments, kinds)
        if self.per == "pair":
            return self.head(hidden, segments > 0, self.runtime)
        if self.config.headless:
            raise InputError(
                "predict.output: this model has no head for masked tokens, so it gives only the "
                "embeddings of a predict.source."
            )
        hidden = transformer.ACTIVATIONS[self.config.activation](self.head.dense(hidden))
        table, bias = self.embed[...], self.head.token_bias[...]
        return Logits(self.head.norm(hidden), table, self.runtime, bias, bool(self.config.lora))

    def embedding(
        self, tokens: jax.Array, segments: jax.Array, kinds: jax.Array | None = None
    ) -> jax.Array:
        """What a classifier's head reads, or else a row's tokens, pooled."""
        hidden = self.encode(tokens, segments, kinds)
        if self.per != "row":
            return self._pooled(hidden.astype(jnp.float32), segments)
        # A published BERT has learnt to sum a text up in its first token. A new one has not.
        is_original = self.config.layout == "original"
        summary = hidden[:, 0] if is_original else transformer.mean_over(hidden, segments)
        activation = jax.nn.relu if self.config.family == "distilbert" else jnp.tanh
        return activation(self.pooler(summary))

    def _pooled(self, hidden: jax.Array, segments: jax.Array) -> jax.Array:
        if self.config.pooling == "cls":  # rows may be padded on the left
            vectors = hidden[jnp.arange(len(hidden)), (segments > 0).argmax(1)]
        elif self.config.pooling == "max":
            vectors = jnp.where(segments[..., None] > 0, hidden, -1e9).max(1)
        else:
            vectors = transformer.mean_over(hidden, segments)
        norms = jnp.maximum(jnp.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors / norms if self.config.normalize else vectors

    def encode(
        self, tokens: jax.Array, segments: jax.Array, kinds: jax.Array | None = None
    ) -> jax.Array:
        """`kinds` tells the two texts of a pair apart."""
        config, runtime, block = self.config, self.runtime, self.config.block
        positions, rotation = transformer.positions_in(segments), None
        x = self.embed[...][tokens].astype(jnp.float32)
        if config.text_kinds:
            x += self.kinds[...][0 if kinds is None else jnp.minimum(kinds, config.text_kinds - 1)]
        if block.norm_first:
            rotation = rope.rotation(positions, block.head_size, ROPE_THETA, None)
        else:
            places = config.first_position + positions
            x = self.norm(x + self.positions[...].at[places].get(mode="clip"))
        attend = self._attention(segments)

        def layer(x: jax.Array, scanned: Any) -> tuple[jax.Array, None]:
            parts = Layer(block, runtime, *scanned)
            return parts.mlp(parts.attention(x, attend, rotation)[0]), None

        x = runtime.constrain(self.dropout(x.astype(self.dtype)), "batch")
        each = transformer.values_of(self.layers), self.dropout.keys(config.depth, config.lora)
        x = jax.lax.scan(runtime.rematerialized(layer), x, each)[0]
        return self.norm(x) if block.norm_first else x

    def _attention(self, segments: jax.Array) -> Callable[..., tuple[jax.Array, None]]:
        if self.config.family != "mpnet":
            return lambda *heads: (self.runtime.attend(*heads, segments, None, causal=False), None)
        length, mask = segments.shape[1], visible(segments, None, causal=False)
        bias = relative_bias(self.distances[...], jnp.arange(length), length, MPNET_DISTANCE, False)
        return lambda q, k, v: (jax.nn.dot_product_attention(q, k, v, bias, mask), None)

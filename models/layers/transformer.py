"""The layers that every transformer shares. Their weights are stacked, and scanned."""

import functools
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from tpuflow.core.errors import InputError
from tpuflow.core.schema import TEXT
from tpuflow.models.contracts import Signature
from tpuflow.models.layers import rope
from tpuflow.models.layers.lora import LORA_IN, LORA_OUT, SCALES, Lora
from tpuflow.models.runtime import LAYER_INPUT, Runtime
from tpuflow.parallel import quantized_weights
from tpuflow.parallel.sharding import STACKED
from tpuflow.parallel.tuning import LANE

Activation = Literal["silu", "relu", "gelu", "gelu_new"]
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "gelu_new": jax.nn.gelu,
}


class Matrix(NamedTuple):
    """One of a layer's projections. Its weight is (outputs, inputs), as Hugging Face stores it."""

    shape: tuple[int, int]
    axes: tuple[str, str]
    has_bias: bool


@dataclass(frozen=True)
class Block:
    """What each layer of a stack is like."""

    width: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int
    epsilon: float
    activation: Activation = "silu"
    gated: bool = True
    centred: bool = False  # LayerNorm, and not RMSNorm
    norm_first: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    has_cross_attention: bool = False  # to an encoder's output
    dropout: float = 0
    lora: Lora | None = None

    def matrices(self) -> dict[str, Matrix]:
        width, queries = self.width, self.heads * self.head_size
        shared = Matrix((self.kv_heads * self.head_size, width), ("heads", "embed"), self.qkv_bias)
        wide = Matrix((self.hidden, width), ("mlp", "embed"), self.mlp_bias)
        attention = {
            "query": Matrix((queries, width), ("heads", "embed"), self.qkv_bias),
            "key": shared,
            "value": shared,
            "out": Matrix((width, queries), ("embed", "heads"), self.out_bias),
        }
        return {
            **attention,
            **{
                f"cross_{name}": matrix
                for name, matrix in attention.items()
                if self.has_cross_attention
            },
            **({"gate": wide} if self.gated else {}),
            "up": wide,
            "down": Matrix((width, self.hidden), ("embed", "mlp"), self.mlp_bias),
        }

    def stack(
        self, depth: int, rngs: nnx.Rngs, deviation: Callable[[str, Matrix], float]
    ) -> nnx.Dict:
        """Return the first weights of so many layers."""
        if self.lora and "gate" in self.lora.targets and not self.gated:
            raise InputError("model.lora.targets: the model's MLP has no gate. Remove it.")

        def stacked(value: jax.Array, *axes: str | None) -> nnx.Variable:
            return nnx.Param(value, axes=(STACKED, *axes))

        sizes = {"attention_norm": self.width, "mlp_norm": self.width}
        if self.has_cross_attention:
            sizes["cross_norm"] = self.width
        if self.qk_norm:
            sizes |= {"query_norm": self.head_size, "key_norm": self.head_size}
        layers = {name: stacked(jnp.ones((depth, size)), None) for name, size in sizes.items()}
        for name, size in sizes.items() if self.centred else ():
            layers[f"{name}_bias"] = stacked(jnp.zeros((depth, size)), None)
        for name, matrix in self.matrices().items():
            shape, axes, has_bias = matrix
            # What is added to the residual stream shrinks with the number of such additions.
            shrink = (2 * depth) ** -0.5 if axes[0] == "embed" else 1
            layers[name] = stacked(
                normal(rngs, (depth, *shape), deviation(name, matrix) * shrink), *axes
            )
            if self.lora and self.lora.is_quantized:
                values, scales = quantized_layers(layers[name].get_value(), self.lora.base)
                layers |= {name: stacked(values, *axes), name + SCALES: stacked(scales, *axes)}
            if has_bias:
                layers[f"{name}_bias"] = stacked(jnp.zeros((depth, shape[0])), axes[0])
        for name, ((outputs, inputs), axes, _) in self.matrices().items():
            if self.lora and self.lora.adapts(name):
                narrowing = normal(rngs, (depth, self.lora.rank, inputs), inputs**-0.5)
                layers[name + LORA_IN] = stacked(narrowing, None, axes[1])
                layers[name + LORA_OUT] = stacked(
                    jnp.zeros((depth, outputs, self.lora.rank)), axes[0], None
                )
        return nnx.Dict(layers)


@dataclass(frozen=True)
class Layer:
    """One layer's parts. Each adds to the stream `x`. With a key, it drops some of what it adds."""

    block: Block
    runtime: Runtime
    weights: Mapping[str, jax.Array]
    key: jax.Array | None = None

    def attention(
        self, x: jax.Array, attend: Callable[..., Any], rotation: rope.Rotation | None = None
    ) -> tuple[jax.Array, Any]:
        """`attend` gives its result, and something that is passed on."""
        x = checkpoint_name(x, LAYER_INPUT)
        normed = self._before(x, "attention")
        query, key, value = (self.heads(normed, name) for name in ("query", "key", "value"))
        if self.block.qk_norm:
            query, key = self._norm(query, "query"), self._norm(key, "key")
        if rotation:
            query, key = rope.rotate(query, rotation), rope.rotate(key, rotation)
        mixed, passed = attend(query, key, value)
        added = self._project(mixed.reshape(*x.shape[:2], -1), "out")
        return self._after(x, added, "attention"), passed

    def cross_attention(self, x: jax.Array, attend: Callable[[jax.Array], jax.Array]) -> jax.Array:
        mixed = attend(self.heads(self._before(x, "cross"), "cross_query"))
        return self._after(x, self._project(mixed.reshape(*x.shape[:2], -1), "cross_out"), "cross")

    def mlp(self, x: jax.Array) -> jax.Array:
        normed, activation = self._before(x, "mlp"), ACTIVATIONS[self.block.activation]
        if self.block.gated:
            hidden = activation(self._project(normed, "gate")) * self._project(normed, "up")
        else:
            hidden = activation(self._project(normed, "up"))
        return self.runtime.constrain(self._after(x, self._project(hidden, "down"), "mlp"), "batch")

    def heads(self, x: jax.Array, name: str) -> jax.Array:
        return self._project(x, name).reshape(*x.shape[:2], -1, self.block.head_size)

    def _project(self, x: jax.Array, name: str) -> jax.Array:
        times, weights, lora = self.runtime.matmul, self.weights, self.block.lora
        matrix = self.block.matrices()[name]
        y = self._frozen(x, name) if lora else self.runtime.projected(x, weights[name], matrix.axes)
        if lora and lora.adapts(name):
            kept = self._dropped(x, name + LORA_IN, lora.dropout)
            narrow = lora.scale * times(kept, weights[name + LORA_IN], exactly=True)
            y += times(narrow, weights[name + LORA_OUT], exactly=True)
        if matrix.has_bias:
            y += self.weights[f"{name}_bias"].astype(y.dtype)
        return checkpoint_name(self.runtime.constrain(y, "batch", None, matrix.axes[0]), name)

    def _frozen(self, x: jax.Array, name: str) -> jax.Array:
        def times(x: jax.Array, weight: Any, scales: jax.Array | None) -> jax.Array:
            if scales is not None:  # gathered while it is small, and then widened
                axes = self.block.matrices()[name].axes
                gathered = (self.runtime.constrain(it, *axes) for it in (weight, scales))
                weight = quantized_weights.dequantized(*gathered)
            return self.runtime.matmul(x, weight)

        weight, scales = self.weights[name], self.weights.get(name + SCALES)
        if not isinstance(weight, jax.Array) or weight.dtype == x.dtype:
            return times(x, weight, scales)
        # Or the backward pass would keep a wide copy of every layer's weight.
        return jax.checkpoint(times, prevent_cse=False)(x, weight, scales)

    def _dropped(self, x: jax.Array, part: str, rate: float) -> jax.Array:
        if self.key is None or not rate:
            return x
        key = jax.random.fold_in(self.key, zlib.crc32(part.encode()))
        return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)

    def _before(self, x: jax.Array, part: str) -> jax.Array:
        return self.runtime.constrain(self._norm(x, part), "batch") if self.block.norm_first else x

    def _after(self, x: jax.Array, added: jax.Array, part: str) -> jax.Array:
        added = self._dropped(added, part, self.block.dropout)
        return x + added if self.block.norm_first else self._norm(x + added, part)

    def _norm(self, x: jax.Array, part: str) -> jax.Array:
        scale, bias = self.weights[f"{part}_norm"], self.weights.get(f"{part}_norm_bias")
        return norm(x, scale, self.block.epsilon, bias)


class Dropout(nnx.Dropout):
    def keys(self, count: int, lora: Lora | None) -> jax.Array | None:
        """Return random keys for scanned layers, while the model is training."""
        if self.deterministic or not (self.rate or (lora and lora.dropout)):
            return None
        assert self.rngs is not None
        return jax.random.split(self.rngs(), count)


def norm(
    x: jax.Array, scale: jax.Array, epsilon: float, bias: jax.Array | None = None
) -> jax.Array:
    """LayerNorm if there is a bias, and else RMSNorm."""
    exact = x.astype(jnp.float32)
    if bias is not None:
        exact -= exact.mean(-1, keepdims=True)
    normed = exact * jax.lax.rsqrt(jnp.mean(exact**2, -1, keepdims=True) + epsilon) * scale
    return (normed if bias is None else normed + bias).astype(x.dtype)


def normal(rngs: nnx.Rngs, shape: tuple[Any, ...], deviation: float) -> jax.Array:
    return deviation * jax.random.normal(rngs.params(), shape)


def quantized_layers(stacked: jax.Array, kind: str) -> tuple[jax.Array, jax.Array]:
    """One after another, so that only one is in float32 at a time."""
    return jax.lax.map(functools.partial(quantized_weights.quantized, kind=kind), stacked)


def values_of(layers: nnx.Dict) -> dict[str, jax.Array]:
    return {name: variable.get_value() for name, variable in layers.items()}


def positions_in(segments: jax.Array) -> jax.Array:
    """Count from 0 in each document."""
    places = jnp.arange(segments.shape[1])
    starts = jnp.where(segments != jnp.roll(segments, 1, 1), places, 0)
    return places - jax.lax.cummax(starts, 1)


def mean_over(hidden: jax.Array, segments: jax.Array) -> jax.Array:
    counts = (segments > 0).astype(jnp.float32)[..., None]
    return (counts * hidden).sum(1) / jnp.maximum(counts.sum(1), 1)


def head_size_of(width: int, heads: int, fix: str = "") -> int:
    if width % heads:
        raise InputError(
            f"model.options.heads: {heads} does not divide the width, {width}. Change one of "
            f"them{fix}."
        )
    return width // heads


def vocabulary_for(signature: Signature, vocabulary: int | None, max_length: int | None) -> int:
    """Refuse text that the model has no room for, and return the size of its vocabulary."""
    tokens = signature.inputs[TEXT].vocabulary
    if tokens > (vocabulary or tokens):
        raise InputError(
            f"data.tokenizer: has {tokens:,} tokens, and the model has room for {vocabulary:,}. "
            "Use the model's own tokenizer, or for a new model raise model.options.vocabulary."
        )
    if signature.length > (max_length or signature.length):
        raise InputError(
            f"data.length: {signature.length:,} is more than the {max_length:,} tokens that the "
            "model is made for. Lower it, or raise model.options.max_length."
        )
    return vocabulary or LANE * -(-tokens // LANE)

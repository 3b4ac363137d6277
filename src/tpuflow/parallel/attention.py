"""Attention within the documents of packed rows, by the best kernel for each platform.

Queries are (rows, length, heads, size). Keys and values may have fewer heads, which groups of
queries share. `segments` is (rows, length), and a token sees only tokens with its own number:
all of them, or if it is causal those up to itself, and within the `window` if there is one.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, PartitionSpec

from tpuflow.parallel.sharding import BATCH_AXES

Kernel = Callable[..., jax.Array]  # as `plain`
SAVED_NAME = "attention"  # for rematerialisation policies that keep the result
SPLASH_BLOCKS = (512, 256, 128)


def plain(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array,
    window: int | None,
    causal: bool = True,
) -> jax.Array:
    mask = visible(segments, window, causal)
    return checkpoint_name(jax.nn.dot_product_attention(query, key, value, mask=mask), SAVED_NAME)


def fused(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array,
    window: int | None,
    causal: bool = True,
) -> jax.Array:
    """cuDNN's flash attention, where it takes these shapes."""
    length, size = query.shape[1], query.shape[3]
    if query.dtype != jnp.bfloat16 or size > 128 or size % 8 or length % 2:
        return plain(query, key, value, segments, window, causal)
    mask = visible(segments, window, causal)
    mixed = jax.nn.dot_product_attention(
        query, key, value, mask=mask, is_causal=causal, implementation="cudnn"
    )
    return checkpoint_name(mixed, SAVED_NAME)


def splash(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array,
    window: int | None,
    causal: bool = True,
    interpret: bool = False,
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as kernels

    _, length, heads, size = query.shape
    missing = -length % SPLASH_BLOCKS[-1]  # added at the end, where no real token looks
    square = (length + missing,) * 2
    block = next(block for block in SPLASH_BLOCKS if square[0] % block == 0)
    mask = kernels.LocalMask(square, (window - 1, 0), 0) if window else kernels.CausalMask(square)
    blocks = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    kernel = kernels.make_splash_mha_single_device(
        kernels.MultiHeadMask([mask if causal else kernels.FullMask(square)] * heads),
        block_sizes=kernels.BlockSizes(**dict.fromkeys(blocks, block)),  # type: ignore[arg-type]
        residual_checkpoint_name=SAVED_NAME,
        interpret=interpret,
    )
    query, key, value = (
        jnp.pad(array.swapaxes(1, 2), ((0, 0), (0, 0), (0, missing), (0, 0)))
        for array in (query * size**-0.5, key, value)
    )
    segments = jnp.pad(segments, ((0, 0), (0, missing)), constant_values=0 if causal else -1)
    mixed = jax.vmap(kernel)(query, key, value, kernels.SegmentIds(segments, segments))
    return mixed[:, :, :length].swapaxes(1, 2)


def on_mesh(kernel: Kernel, mesh: Mesh) -> Kernel:
    """Give each device its own rows and heads, because the compiler cannot split a kernel."""

    def attend(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        segments: jax.Array,
        window: int | None,
        causal: bool = True,
    ) -> jax.Array:
        ways = mesh.shape["tensor"] if query.shape[2] % mesh.shape["tensor"] == 0 else 1
        copies = math.lcm(key.shape[2], ways) // key.shape[2]
        if copies > 1:
            key, value = jnp.repeat(key, copies, 2), jnp.repeat(value, copies, 2)
        spec = PartitionSpec(BATCH_AXES, None, "tensor" if ways > 1 else None)
        return jax.shard_map(
            functools.partial(kernel, window=window, causal=causal),
            mesh=mesh,
            in_specs=(spec, spec, spec, PartitionSpec(BATCH_AXES)),
            out_specs=spec,
            check_vma=False,
        )(query, key, value, segments)

    return attend


def decode_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    is_visible: jax.Array,
) -> jax.Array:
    """One token sees itself and earlier ones, whose keys are (rows, heads, places, size).

    It is kept apart from them, so that the layers read the KV cache as it lies and never change it.
    """
    rows, heads, _, size = keys.shape
    groups, exact = query.reshape(rows, heads, -1, size), jnp.float32
    scores = jnp.einsum("rhps,rhgs->rhpg", keys, groups, preferred_element_type=exact)
    scores = jnp.where(is_visible[:, None, None], scores.swapaxes(2, 3), -jnp.inf)
    self_score = (groups.astype(exact) * key.swapaxes(1, 2)).sum(-1, keepdims=True)
    shares = jax.nn.softmax(jnp.concatenate([scores, self_score], -1) * size**-0.5).astype(
        values.dtype
    )
    mixed = jnp.einsum("rhgp,rhps->rhgs", shares[..., :-1], values)
    return (mixed + shares[..., -1:] * value.swapaxes(1, 2)).reshape(query.shape)


def visible(segments: jax.Array, window: int | None, causal: bool) -> jax.Array:
    places = jnp.arange(segments.shape[1])
    behind = places[:, None] - places
    near = (behind >= 0) & (behind < (window or len(places))) if causal else True
    return ((segments[:, :, None] == segments[:, None, :]) & near)[:, None]

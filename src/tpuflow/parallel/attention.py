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
from tpuflow.parallel.tuning import UNTUNED, Tuning

Kernel = Callable[..., jax.Array]  # as `plain`
SAVED_NAME = "attention"  # for rematerialisation policies that keep the result
CHUNK = 128  # queries that `chunked` scores at once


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


def chunked(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array,
    window: int | None,
    causal: bool = True,
) -> jax.Array:
    """As `plain`, but a few queries at a time, so that memory grows only as the length does."""
    length = query.shape[1]
    if length <= CHUNK:
        return plain(query, key, value, segments, window, causal)

    def attend(places: jax.Array) -> jax.Array:
        mask = visible(segments, window, causal, places)
        return jax.nn.dot_product_attention(query[:, places], key, value, mask=mask)

    places = jnp.arange(length + -length % CHUNK).clip(max=length - 1).reshape(-1, CHUNK)
    mixed = jax.lax.map(jax.checkpoint(attend, prevent_cse=False), places).swapaxes(0, 1)
    return checkpoint_name(mixed.reshape(len(query), -1, *query.shape[2:])[:, :length], SAVED_NAME)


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
    tuning: Tuning = UNTUNED,
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as kernels

    from tpuflow.parallel.splash_masks import mask_for

    _, length, heads, size = query.shape
    count, block, compute, is_fused = tuning.blocks(length, window, size, query.dtype.itemsize)
    missing = count * block - length  # added at the end, where no real token looks
    kernel = kernels.make_splash_mha_single_device(
        kernels.MultiHeadMask([mask_for(count * block, window, causal)] * heads),
        block_sizes=kernels.BlockSizes(
            block_q=block,
            block_kv=block,
            block_kv_compute=compute,
            block_q_dkv=block,
            block_kv_dkv=block,
            block_kv_dkv_compute=compute,
            # This kernel scores all its keys at once.
            block_q_dq=None if is_fused else block,
            block_kv_dq=None if is_fused else compute,
            use_fused_bwd_kernel=is_fused,
        ),
        residual_checkpoint_name=SAVED_NAME,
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


def visible(
    segments: jax.Array, window: int | None, causal: bool, queries: jax.Array | None = None
) -> jax.Array:
    """Return (rows, 1, queries, keys), for the queries at some places or else at all."""
    places = jnp.arange(segments.shape[1])
    own, behind = (
        (segments, places) if queries is None else (jnp.take(segments, queries, 1), queries)
    )
    behind = behind[:, None] - places
    near = (behind >= 0) & (behind < (window or len(places))) if causal else True
    return ((own[:, :, None] == segments[:, None, :]) & near)[:, None]

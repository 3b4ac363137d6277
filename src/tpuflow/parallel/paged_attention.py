"""Attention over a KV cache that lies in pages, so that a row takes only the room that it fills.

A row's `table` lists its pages in order. Rows that begin alike may list the same ones.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

SPARE_PAGE = 0  # fills up tables, and takes what idle rows write
_LOWEST = -1e30


class Paging(NamedTuple):
    """The sizes that suit one kind of device."""

    page: int  # tokens
    block: int  # tokens of a row that are read at once
    tile: int  # rows that are read at once, as far as the longest of them reaches
    prefill_tokens: int  # in one step
    most_rows: int  # beyond which a step decodes no more tokens a second
    fewest_rows: int  # below which a step takes no less time
    overflow: float  # the rows that may be ready for each slot, before a larger batch is faster


ON_CHIPS = Paging(
    page=64, block=512, tile=16, prefill_tokens=2048, most_rows=512, fewest_rows=8, overflow=1.1
)
ON_CPU = Paging(
    page=8, block=64, tile=8, prefill_tokens=256, most_rows=64, fewest_rows=4, overflow=1.5
)


class KVCache(NamedTuple):
    keys: Any  # (layers, heads, pages, page, size)
    values: Any


class Heads(NamedTuple):
    """What a model keeps of each token."""

    layers: int
    queries: int
    keys: int
    size: int

    def split(self, tensor: int) -> tuple[int, int]:
        """Return over how many devices the cache's heads lie, and how many it has with copies."""
        ways = tensor if self.queries % tensor == 0 else 1
        return ways, math.lcm(self.keys, ways)

    def values_on_a_device(self, tensor: int) -> int:
        ways, heads = self.split(tensor)
        return 2 * self.layers * heads // ways * self.size


def cache_shapes(mesh: Mesh, heads: Heads, pages: int, page: int, dtype: Any) -> KVCache:
    ways, count = heads.split(mesh.shape["tensor"])
    placed = NamedSharding(mesh, PartitionSpec(None, "tensor" if ways > 1 else None))
    shape = heads.layers, count, pages, page, heads.size
    return KVCache(*[jax.ShapeDtypeStruct(shape, dtype, sharding=placed)] * 2)


def attend(
    mesh: Mesh,
    paging: Paging,
    window: int | None,
    starts: jax.Array,
    tables: jax.Array,
    cache: KVCache,
    layer: jax.Array,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
) -> tuple[jax.Array, KVCache]:
    """Store one token or one page of each row, from the position in `starts`, and attend.

    All rows are stored first, so a row may read a page that another fills in the same step. Each
    device has its own heads, which keeps the compiler from moving the cache.
    """
    copies = cache.keys.shape[1] // key.shape[2]
    key, value = (jnp.repeat(it, copies, 2) for it in (key, value))
    axis = "tensor" if query.shape[2] % mesh.shape["tensor"] == 0 else None
    whole, cached, new = PartitionSpec(), PartitionSpec(None, axis), PartitionSpec(None, None, axis)
    return jax.shard_map(
        functools.partial(_on_device, paging, window),
        mesh=mesh,
        in_specs=(whole, whole, cached, whole, new, new, new),
        out_specs=(new, cached),
        check_vma=False,
    )(starts, tables, cache, layer, query, key, value)


def _on_device(
    paging: Paging,
    window: int | None,
    starts: jax.Array,
    tables: jax.Array,
    cache: KVCache,
    layer: jax.Array,
    query: jax.Array,
    *new: jax.Array,
) -> tuple[jax.Array, KVCache]:
    (rows, length, _, size), heads = query.shape, cache.keys.shape[1]
    pages = jnp.take_along_axis(tables, starts[:, None] // paging.page, 1)
    place: Any = layer, jnp.arange(heads), pages
    if length == 1:
        place, new = (*place, starts[:, None] % paging.page), tuple(it[:, 0] for it in new)
    else:
        new = tuple(it.swapaxes(1, 2) for it in new)
    cache = KVCache(*(old.at[place].set(it) for old, it in zip(cache, new, strict=True)))
    groups = query.reshape(rows, length, heads, -1, size).swapaxes(1, 2)
    tile = math.gcd(rows, paging.tile)
    tiles = tuple(it.reshape(-1, tile, *it.shape[1:]) for it in (groups, starts, tables))
    mixed = jax.lax.map(lambda it: _of_tile(paging, window, cache, layer, *it), tiles)
    return mixed.reshape(groups.shape).swapaxes(1, 2).reshape(query.shape), cache


def _of_tile(
    paging: Paging,
    window: int | None,
    cache: KVCache,
    layer: jax.Array,
    groups: jax.Array,
    starts: jax.Array,
    tables: jax.Array,
) -> jax.Array:
    """An online softmax over blocks. One that a row cannot see leaves its sums exactly as they are,
    so its result does not depend on the rows beside it."""
    rows, heads, length, group, size = groups.shape
    queries, count = groups.reshape(rows, heads, -1, size), paging.block // paging.page
    positions = starts[:, None, None, None] + jnp.arange(length).repeat(group)[:, None]

    def add_block(number: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        before, total, mixed = sums
        pages = jax.lax.dynamic_slice_in_dim(tables, number * count, count, 1)
        chosen = layer, jnp.arange(heads)[:, None], pages[:, None]
        keys, values = (
            it.at[chosen].get(mode="promise_in_bounds").reshape(rows, heads, -1, size)
            for it in cache
        )
        places = number * paging.block + jnp.arange(paging.block)
        # What a page's last owner left there may be NaN, which a share of 0 would not remove.
        values = jnp.where((places < starts[:, None] + length)[:, None, :, None], values, 0)
        is_seen = places <= positions
        if window:
            is_seen &= places > positions - window
        scores = jnp.einsum("rhps,rhqs->rhpq", keys, queries, preferred_element_type=jnp.float32)
        scores = jnp.where(is_seen, scores.swapaxes(2, 3) * size**-0.5, -jnp.inf)
        highest = jnp.maximum(before, scores.max(-1, keepdims=True))
        shares, fading = jnp.exp(scores - highest), jnp.exp(before - highest)
        more = jnp.matmul(shares.astype(values.dtype), values, preferred_element_type=jnp.float32)
        return highest, fading * total + shares.sum(-1, keepdims=True), fading * mixed + more

    none = jnp.zeros((*queries.shape[:3], 1))
    first = jnp.maximum(0, starts.min() + 1 - window) // paging.block if window else 0
    stop = (starts.max() + length - 1) // paging.block + 1
    _, total, mixed = jax.lax.fori_loop(
        first, stop, add_block, (none + _LOWEST, none, jnp.zeros(queries.shape))
    )
    return (mixed / total).astype(groups.dtype)

"""Embedding tables that are split by row. Ids and vectors travel between devices; a table never."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from tpuflow.parallel import sharding

SCORES_AT_ONCE = 2**24  # on each device
_EVERYWHERE = PartitionSpec()


class Ranking(NamedTuple):
    rows: jax.Array  # (queries, count), the best first
    scores: jax.Array  # minus infinity where there are too few rows
    log_total: jax.Array  # of e to the power of every allowed row's score


def look_up(mesh: Mesh, table: jax.Array, rows: jax.Array) -> jax.Array:
    """Return a vector for each of `rows`, whose first axis is the batch."""
    axes = _axes(mesh, table)
    is_scattered = len(rows) % math.prod(mesh.shape[axis] for axis in axes) == 0

    def on_shard(shard: jax.Array, rows: jax.Array) -> jax.Array:
        found = shard.at[_places(shard, rows, axes)].get(mode="fill", fill_value=0)
        if axes and is_scattered:
            return jax.lax.psum_scatter(found, axes, tiled=True)
        return jax.lax.psum(found, axes)

    split = PartitionSpec(axes)
    on_devices = _mapped(
        mesh, on_shard, (split, _EVERYWHERE), split if is_scattered else _EVERYWHERE
    )
    return on_devices(table, rows)


def adagrad(
    mesh: Mesh, table: jax.Array, sums: jax.Array, rows: jax.Array, gradients: jax.Array, rate: Any
) -> tuple[jax.Array, jax.Array]:
    """Return the table and its sums of squared gradients, changed at `rows` alone."""
    axes = _axes(mesh, table)

    def on_shard(
        shard: jax.Array, sums: jax.Array, rows: jax.Array, gradients: jax.Array, rate: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        places, gradients = _merged(_places(shard, rows.ravel(), axes), gradients, len(shard))
        hints: Any = {"unique_indices": True, "indices_are_sorted": True}
        sums = sums.at[places].add(gradients**2, mode="drop", **hints)
        scale = jax.lax.rsqrt(sums.at[places].get(mode="fill", fill_value=1, **hints))
        return shard.at[places].add(-rate * gradients * scale, mode="drop", **hints), sums

    split = PartitionSpec(axes)
    on_devices = _mapped(mesh, on_shard, (split, split, *[_EVERYWHERE] * 3), (split, split))
    return on_devices(table, sums, rows, gradients.reshape(rows.size, -1), jnp.float32(rate))


def best_rows(
    mesh: Mesh, table: jax.Array, queries: jax.Array, count: int, allowed: range, barred: jax.Array
) -> Ranking:
    """Rank the `allowed` rows by their product with each query, apart from its `barred` ones."""
    axes = _axes(mesh, table)

    def on_shard(shard: jax.Array, queries: jax.Array, barred: jax.Array) -> Ranking:
        size = min(len(shard), max(count, SCORES_AT_ONCE // len(queries)))
        first, each = _first(shard, axes), jnp.arange(len(queries))[:, None]

        def add_piece(best: Ranking, start: jax.Array) -> tuple[Ranking, None]:
            at = jnp.minimum(start, len(shard) - size)  # so the last overlaps the one before it
            rows = first + at + jnp.arange(size)
            counts = (rows >= jnp.maximum(allowed.start, first + start)) & (rows < allowed.stop)
            scores = queries @ jax.lax.dynamic_slice_in_dim(shard, at, size).T
            places = jnp.where(barred >= rows[0], barred - rows[0], size)
            scores = jnp.where(counts, scores, -jnp.inf).at[each, places].set(-jnp.inf, mode="drop")
            highest, chosen = jax.lax.top_k(scores, min(count, size))
            piece = Ranking(rows[chosen], highest, jax.nn.logsumexp(scores, -1)[:, None])
            return _best(
                jax.tree.map(lambda *two: jnp.concatenate(two, 1), best, piece), count
            ), None

        nothing = jnp.full((len(queries), count), -jnp.inf)
        empty = Ranking(jnp.zeros(nothing.shape, jnp.int32), nothing, nothing[:, :1])
        best = jax.lax.scan(add_piece, empty, jnp.arange(0, len(shard), size))[0]
        gather = functools.partial(jax.lax.all_gather, axis_name=axes, axis=1, tiled=True)
        return _best(jax.tree.map(gather, best), count) if axes else best

    specs = PartitionSpec(axes), _EVERYWHERE, _EVERYWHERE
    best = _mapped(mesh, on_shard, specs, _EVERYWHERE)(table, queries, barred)
    return best._replace(log_total=best.log_total[:, 0])


def _best(joined: Ranking, count: int) -> Ranking:
    scores, chosen = jax.lax.top_k(joined.scores, count)
    total = jax.nn.logsumexp(joined.log_total, -1, keepdims=True)
    return Ranking(jnp.take_along_axis(joined.rows, chosen, 1), scores, total)


def _merged(places: jax.Array, gradients: jax.Array, end: int) -> tuple[jax.Array, jax.Array]:
    """Sum the gradients of each place. The entries that this frees get places beyond `end`."""
    order = jnp.argsort(places)
    places = places[order]
    groups = jnp.cumsum(places != jnp.roll(places, 1).at[0].set(places[0]))
    summed = jax.ops.segment_sum(gradients[order], groups, len(places), indices_are_sorted=True)
    return (end + 1 + jnp.arange(len(places))).at[groups].set(places), summed


def _axes(mesh: Mesh, table: jax.Array) -> tuple[str, ...]:
    spec = sharding.weight_axes(mesh.shape, table.shape, (sharding.ROWS, None))
    return (spec and spec[0]) or ()


def _first(shard: jax.Array, axes: tuple[str, ...]) -> Any:
    return len(shard) * jax.lax.axis_index(axes) if axes else 0


def _places(shard: jax.Array, rows: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Where rows lie in this device's share. Those of other devices lie just past its end."""
    places = rows - _first(shard, axes)
    return jnp.where((places >= 0) & (places < len(shard)), places, len(shard))


def _mapped(mesh: Mesh, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

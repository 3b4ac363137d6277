"""A language model's loss and its gradient in one pass, so that no logit is computed twice.

Each device takes its own tokens a chunk at a time, against the whole table. It holds that table
and its gradient meanwhile, which only a large microbatch has the room for.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from tpuflow.models.runtime import Runtime
from tpuflow.parallel.sharding import BATCH_AXES, weight_sharding

# Each chunk reads and writes the table's gradient, so small ones would wait for memory.
CHUNKS, LEAST_CHUNK, MOST_CHUNK = 8, 1024, 2048
# Up to here, the table and its gradient take about what a layer's backward pass will need anyway.
MAX_VOCABULARY_A_TOKEN = 8

Head = tuple[jax.Array, jax.Array | None]  # the table, and any bias


def has_room(vocabulary: int, tokens: int, tensor: int) -> bool:
    """`tokens` are those of one device. A table that is split by token is never whole."""
    return tensor == 1 and vocabulary <= MAX_VOCABULARY_A_TOKEN * tokens


def held_bytes(vocabulary: int, width: int, tokens: int, size: int) -> int:
    """The table and a chunk's logits, once in the compute type and once in float32."""
    return vocabulary * (width + tokens // _chunk_count(tokens)) * (size + 4)


def losses(
    runtime: Runtime, hidden: jax.Array, head: Head, targets: jax.Array, weights: jax.Array
) -> jax.Array:
    """Return each token's loss. Only their sum with these weights has the right gradient."""
    table, bias = head  # narrowed where it lies, or it would be gathered in float32
    head = _split(runtime, table.astype(hidden.dtype)), bias
    total, each = _total(runtime, hidden, head, targets, weights)
    count = jnp.where(weights.sum() > 0, weights.sum(), 1)
    return jax.lax.stop_gradient(each) + (total - jax.lax.stop_gradient(total)) / count  # adds 0


def _split(runtime: Runtime, table: jax.Array) -> jax.Array:
    assert runtime.mesh
    placed = weight_sharding(runtime.mesh, table.shape, ("vocab", "embed"))
    return jax.lax.with_sharding_constraint(table, placed)


def _chunk_count(tokens: int) -> int:
    return math.ceil(tokens / min(MOST_CHUNK, max(LEAST_CHUNK, tokens / CHUNKS)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _total(runtime: Runtime, *arguments: Any) -> tuple[jax.Array, jax.Array]:
    return _forward(runtime, *arguments)[0]


def _forward(
    runtime: Runtime, hidden: jax.Array, head: Head, targets: jax.Array, weights: jax.Array
) -> Any:
    rows = PartitionSpec(BATCH_AXES)
    each, of_hidden, of_heads = jax.shard_map(
        functools.partial(_on_device, runtime),
        mesh=runtime.mesh,
        in_specs=(rows, PartitionSpec(), rows, rows),
        out_specs=rows,
        check_vma=False,
    )(hidden, head, targets, weights)
    # In the compute type, as every other weight's gradient is summed over the devices.
    of_table, of_bias = jax.tree.map(lambda it: jax.lax.reduce_sum(it, (0,)), of_heads)
    of_table = _split(runtime, of_table)
    # Adding 0 makes the layers' backward pass wait until the whole table's gradient is split, and
    # so freed. A barrier would not, for the CPU's compiler drops those before it schedules.
    of_hidden += 0 * of_table.sum()
    return ((each * weights).sum(), each), (of_hidden, (of_table, of_bias))


def _backward(_: Runtime, gradients: Any, changes: tuple[jax.Array, jax.Array]) -> Any:
    return *jax.tree.map(lambda it: (changes[0] * it).astype(it.dtype), gradients), None, None


_total.defvjp(_forward, _backward)


def _on_device(
    runtime: Runtime, hidden: jax.Array, head: Head, targets: jax.Array, weights: jax.Array
) -> Any:
    tokens, count = targets.size, _chunk_count(targets.size)

    def chunks(array: jax.Array) -> jax.Array:
        flat = array.reshape(tokens, -1)
        return jnp.pad(flat, ((0, -tokens % count), (0, 0))).reshape(count, 1, -1, flat.shape[1])

    def joined(array: jax.Array, like: jax.Array) -> jax.Array:
        return array.reshape(-1, array.shape[-1])[:tokens].reshape(like.shape)

    def summed(hidden: jax.Array, head: Head, targets: jax.Array, weights: jax.Array) -> Any:
        table, bias = head
        logits = runtime.kernels.logits(hidden, table) + (0 if bias is None else bias)
        picked = jnp.where(jnp.arange(len(table)) == targets, logits, 0).sum(-1, keepdims=True)
        each = jnp.where(weights > 0, jax.nn.logsumexp(logits, -1, keepdims=True) - picked, 0)
        return (each * weights).sum(), each

    def add_chunk(sums: Head, chunk: Any) -> Any:
        differentiate = jax.grad(summed, (0, 1), has_aux=True)
        (of_hidden, of_head), each = differentiate(chunk[0], head, *chunk[1:])
        return jax.tree.map(jnp.add, sums, of_head), (each, of_hidden)

    zeros = jax.tree.map(lambda it: jnp.zeros(it.shape, jnp.float32), head)
    scanned = chunks(hidden), chunks(targets), chunks(weights)
    sums, (each, of_hidden) = jax.lax.scan(add_chunk, zeros, scanned)
    of_head = jax.tree.map(lambda it, like: it.astype(like.dtype)[None], sums, head)
    return joined(each, targets), joined(of_hidden, hidden), of_head

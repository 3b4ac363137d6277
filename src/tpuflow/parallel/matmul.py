"""Matmuls of activations, (rows, length, inputs), with a weight, (outputs, inputs)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from tpuflow.parallel import sharding

Matmul = Callable[[jax.Array, jax.Array], jax.Array]


def plain(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum("rli,oi->rlo", x, weight)


def _to_float32(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum("rli,oi->rlo", x, weight, preferred_element_type=jnp.float32)


def with_gradients(forward: Matmul, of_input: Matmul, of_weight: Matmul) -> Matmul:
    """Both take the result's gradient: `of_input` with the weight, and `of_weight` with `x`."""

    def backward(kept: tuple[jax.Array, jax.Array], change: jax.Array) -> Any:
        x, weight = kept
        return of_input(change, weight), of_weight(change, x)

    matmul = jax.custom_vjp(forward)
    matmul.defvjp(lambda x, weight: (forward(x, weight), (x, weight)), backward)
    return matmul


# Its gradients are in the operands' type, or the weight's would cross the mesh in float32.
to_float32 = with_gradients(
    _to_float32,
    lambda change, weight: change.astype(weight.dtype) @ weight,
    lambda change, x: jnp.einsum("rlo,rli->oi", change.astype(x.dtype), x),
)


def scattering(mesh: Mesh, shape: tuple[int, ...], axes: tuple[str, str]) -> Matmul:
    """A matmul whose weight's gradient is reduce-scattered over `fsdp`.

    That sends half of what an all-reduce does, of which each device would keep only its share.
    """
    placed = sharding.weight_axes(mesh.shape, shape, axes)
    if mesh.shape["tensor"] > 1 or mesh.shape["fsdp"] == 1 or "fsdp" not in placed:
        return plain

    def on_device(change: jax.Array, x: jax.Array) -> jax.Array:
        own = jnp.einsum("rlo,rli->oi", change, x)
        own = jax.lax.psum_scatter(own, "fsdp", scatter_dimension=placed.index("fsdp"), tiled=True)
        return jax.lax.psum(own, "data")

    rows, split = PartitionSpec(sharding.BATCH_AXES), PartitionSpec(*placed)
    of_weight = jax.shard_map(on_device, mesh=mesh, in_specs=rows, out_specs=split, check_vma=False)
    return with_gradients(plain, jnp.matmul, of_weight)

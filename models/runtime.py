"""What a model leaves to whoever runs it: where activations lie, kernels, and what to recompute."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from tpuflow.parallel import attention, embedding_tables, int8, sharding
from tpuflow.parallel.kernels import KERNELS, Kernels
from tpuflow.parallel.matmul import scattering

# The activations that each policy keeps for the backward pass, by their `checkpoint_name`.
KEPT = {
    "full": (),
    "attention": (attention.SAVED_NAME,),
    "qkv": (attention.SAVED_NAME, "query", "key", "value"),
    "projections": (attention.SAVED_NAME, "query", "key", "value", "out", "gate", "up"),
}
# This one keeps what `qkv` does, but in the host's memory, and each layer's input there too.
OFFLOAD, LAYER_INPUT = "offload", "layer_input"
OFFLOADED = (LAYER_INPUT, *KEPT["qkv"])


@dataclass(frozen=True)
class Runtime:
    """A constructor that asks for `runtime` gets one. The default suits one device."""

    mesh: Mesh | None = None
    remat: str = "none"
    quantize: str = "none"
    kernels: Kernels = KERNELS["cpu"]

    def constrain(self, array: jax.Array, *axes: str | None) -> jax.Array:
        """Say what each dimension of an activation is, so that the compiler moves weights to it."""
        if not self.mesh:
            return array
        placed = sharding.activation_sharding(self.mesh, array.shape, axes)
        return jax.lax.with_sharding_constraint(array, placed)

    @property
    def is_split(self) -> bool:
        return bool(self.mesh and self.mesh.size > 1)

    def by_row(self, result: Any) -> Any:
        """Keep a layer's result split along its first dimension, and leave the rest open."""
        if not (self.mesh and self.is_split and isinstance(result, jax.Array) and result.ndim > 1):
            return result
        placed = sharding.by_row_sharding(self.mesh, result.shape)
        return jax.lax.with_sharding_constraint(result, placed) if placed else result

    @property
    def attend(self) -> attention.Kernel:
        kernel = self.kernels.attend
        return attention.on_mesh(kernel, self.mesh) if self.mesh else kernel

    def matmul(self, x: jax.Array, weight: Any, *, exactly: bool = False) -> jax.Array:
        """See `parallel/matmul.py`. With `exactly`, it is never quantized."""
        if self.quantize == "none" or exactly:
            return self.kernels.multiply(x, weight.astype(x.dtype))
        if isinstance(weight, jax.Array):
            return int8.in_training(x, weight.astype(x.dtype))
        return int8.with_stored(x, weight)

    def projected(self, x: jax.Array, weight: Any, axes: tuple[str, str]) -> jax.Array:
        """`matmul` with a layer's trained weight, which has these logical axes."""
        if not (self.mesh and self.kernels.scatters and self.quantize == "none"):
            return self.matmul(x, weight)
        return scattering(self.mesh, weight.shape, axes)(x, weight.astype(x.dtype))

    def best_rows(
        self, table: jax.Array, queries: jax.Array, count: int, allowed: range, barred: jax.Array
    ) -> embedding_tables.Ranking:
        assert self.mesh
        return embedding_tables.best_rows(self.mesh, table, queries, count, allowed, barred)

    def rematerialized(self, layer: Callable[..., Any], remat: Any = jax.checkpoint) -> Any:
        if self.remat == "none":
            return layer
        policies = jax.checkpoint_policies
        if self.remat != OFFLOAD:
            return remat(layer, policy=policies.save_only_these_names(*KEPT[self.remat]))
        to_host = policies.save_and_offload_only_these_names(
            names_which_can_be_saved=(),
            names_which_can_be_offloaded=OFFLOADED,
            offload_src="device",
            offload_dst="pinned_host",
        )
        return remat(layer, policy=to_host)

"""The table of kernels: how each kind of device computes what the models ask for."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
from jax.sharding import Mesh

from tpuflow.parallel import attention, cpu, matmul
from tpuflow.parallel.compiler_options import vmem_kib
from tpuflow.parallel.sharding import platform_of
from tpuflow.parallel.tuning import Tuning, tuning_for


def _on_every_token(
    layer: Callable[[jax.Array], jax.Array], x: jax.Array, is_real: jax.Array
) -> jax.Array:
    return layer(x)


@dataclass(frozen=True)
class Kernels:
    attend: attention.Kernel = attention.plain
    multiply: matmul.Matmul = matmul.plain
    logits: matmul.Matmul = matmul.to_float32
    # For a layer that treats each token alone, in prefill. It may leave out the padding.
    per_token: Callable[..., jax.Array] = _on_every_token
    whole_logits: int = 0  # the most that are kept for the backward pass, and not computed again
    decode_rows: int = 0  # beyond which a batch generates no faster, if there is such a number


KERNELS = {
    "tpu": Kernels(attention.splash),
    "gpu": Kernels(attention.fused),
    # Several CPU devices stand in for a slice, so they run its program, but for attention.
    "cpu": Kernels(),
    "one cpu": Kernels(
        multiply=cpu.multiply,
        logits=cpu.logits,
        per_token=cpu.without_padding,
        whole_logits=2**25,
        decode_rows=64,
    ),
}


def kernels_for(mesh: Mesh) -> Kernels:
    platform = platform_of(mesh)
    if platform == "tpu":
        return _tuned(tuning_for(mesh)._replace(vmem_kib=vmem_kib(mesh)))
    return KERNELS["one cpu" if (platform, mesh.size) == ("cpu", 1) else platform]


@functools.cache  # so that runtimes for one chip are equal
def _tuned(tuning: Tuning) -> Kernels:
    splash = functools.partial(KERNELS["tpu"].attend, tuning=tuning)
    return replace(KERNELS["tpu"], attend=splash if tuning.block else attention.chunked)

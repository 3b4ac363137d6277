"""The table of kernels: how each kind of device computes what the models ask for."""

import functools
from dataclasses import dataclass, replace

from jax.sharding import Mesh

from tpuflow.parallel import attention, cpu, matmul, paged_attention
from tpuflow.parallel.compiler_options import vmem_kib
from tpuflow.parallel.sharding import platform_of
from tpuflow.parallel.tuning import Tuning, tuning_for


@dataclass(frozen=True)
class Kernels:
    attend: attention.Kernel = attention.plain
    multiply: matmul.Matmul = matmul.plain
    logits: matmul.Matmul = matmul.to_float32
    whole_logits: int = 0  # the most that are kept for the backward pass, and not computed again
    scatters: bool = False  # see `matmul.scattering`
    paging: paged_attention.Paging = paged_attention.ON_CHIPS


KERNELS = {
    "tpu": Kernels(attention.splash),
    "gpu": Kernels(attention.fused),
    # Several CPU devices stand in for a slice, so they run its program, but for attention.
    "cpu": Kernels(paging=paged_attention.ON_CPU),
    "one cpu": Kernels(
        multiply=cpu.multiply,
        logits=cpu.logits,
        whole_logits=2**25,
        paging=paged_attention.ON_CPU,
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
    attend = splash if tuning.block else attention.chunked
    return replace(KERNELS["tpu"], attend=attend, scatters=tuning.scatters)

"""The tuned defaults of each TPU: compiler options, splash attention's blocks, and host offload.

They are the settings of MaxText's benchmarks and of Google's tpu-recipes for dense decoders, as of
August 2026. None has been timed with tpuflow.
"""

import math
from typing import NamedTuple

from jax.sharding import Mesh

from tpuflow.config.chips import CHIPS

LANE = 128  # a TPU stores the last dimension in multiples of this
USUAL_BLOCK = 512
# The fused backward pass writes the queries' gradient once for each block of keys.
MAX_FUSED_BLOCKS = 8
# The compiler decides how many blocks of float32 scores a kernel holds. This is an estimate.
LIVE_SCORES = 3
VMEM_OPTION, DEFAULT_VMEM_KIB = "xla_tpu_scoped_vmem_limit_kib", 16 * 1024

# The recipes set these on v5p and v6e too, where libtpu now refuses them as giving wrong results.
_ASYNC_GATHERS = (
    "xla_tpu_enable_async_collective_fusion=true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather=true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps=true",
    "xla_tpu_overlap_compute_collective_tc=true",
    "xla_enable_async_all_gather=true",
)
_DATA_PARALLEL_OVERLAP = (
    "xla_tpu_enable_data_parallel_all_reduce_opt=true",
    "xla_tpu_data_parallel_opt_different_sized_ops=true",
)
_REDUCE_SCATTER_LAYOUT = (
    "xla_tpu_use_minor_sharding_for_major_trivial_input=true",
    "xla_tpu_relayout_group_size_threshold_for_reduce_scatter=1",
    "xla_tpu_assign_all_reduce_scatter_layout=true",
)
_SPARSE_CORE_COLLECTIVES = (
    "xla_tpu_enable_sparse_core_collective_offload_all_gather=true",
    "xla_tpu_enable_sparse_core_collective_offload_reduce_scatter=true",
    "xla_tpu_enable_sparse_core_collective_offload_all_reduce=true",
)
_NO_COLLECTIVE_MATMUL = ("xla_jf_spmd_threshold_for_windowed_einsum_mib=1000000",)
_HOST_OFFLOAD = (
    "xla_tpu_host_transfer_overlap_limit=24",
    "xla_max_concurrent_host_send_recv=100",
    "xla_tpu_enable_all_experimental_scheduler_features=true",
    "xla_tpu_enable_scheduler_memory_pressure_tracking=true",
    "xla_tpu_scheduler_percent_shared_memory_limit=100",
    "xla_latency_hiding_scheduler_rerun=2",
    "xla_lhs_prioritize_async_depth_over_stall=ENABLED",
    "xla_tpu_aggressive_opt_barrier_removal=ENABLED",
    "xla_tpu_enable_ag_backward_pipelining=true",
    "xla_should_allow_loop_variant_parameter_in_chain=ENABLED",
    "xla_should_add_loop_invariant_op_in_chain=ENABLED",
)


class Blocks(NamedTuple):
    """How splash attention cuts a row, which is padded to a `number` of blocks of `size` tokens."""

    number: int
    size: int
    compute: int  # the keys that are scored at once
    is_fused: bool  # one backward kernel for queries, keys and values

    def vmem_bytes(self, head_size: int, value_bytes: int) -> int:
        """An estimate for whichever kernel needs the most."""
        # Seven arrays have two buffers each, and three have sums in float32.
        heads = _rounded_up(head_size, LANE) * (7 * 2 * value_bytes + 3 * 4)
        statistics = 8 * LANE * 4  # the softmax's, and the masks' indices
        return self.size * (heads + statistics + LIVE_SCORES * 4 * self.compute)


class Tuning(NamedTuple):
    options: tuple[str, ...] = ()
    small_slice_options: tuple[str, ...] = ()  # for slices of 8 to 32 devices
    vmem_kib: int = DEFAULT_VMEM_KIB  # that one operation may take; the rest is for prefetching
    block: int = USUAL_BLOCK  # the largest of splash attention, or 0 where that does not run
    fused_from: float = math.inf  # the length from which its backward pass is fused
    offloads: bool = False  # whether `train.remat: auto` may be `offload`
    scatters: bool = False  # layers' gradients by hand, where the compiler all-reduces them whole

    def compiler_options(self, devices: int, offloading: bool) -> dict[str, str]:
        chosen = self.options + self.small_slice_options * (8 <= devices <= 32)
        chosen += (f"{VMEM_OPTION}={self.vmem_kib}",) * (self.vmem_kib != DEFAULT_VMEM_KIB)
        return dict(option.split("=") for option in chosen + _HOST_OFFLOAD * offloading)

    def blocks(self, length: int, window: int | None, head_size: int, value_bytes: int) -> Blocks:
        """The largest that fit in VMEM, all of one size, with as little padding as that leaves."""
        # A block that the mask cuts is computed whole, so a token's reach should span about four.
        reach = min(length, window or length)
        most = min(self.block, _rounded_up(reach / 4, USUAL_BLOCK))
        while True:
            count, halves = math.ceil(length / most), (1, 2) if most > USUAL_BLOCK else (1,)
            size = _rounded_up(length / count, LANE * halves[-1])
            is_fused = length >= self.fused_from and count <= MAX_FUSED_BLOCKS
            for blocks in (Blocks(count, size, size // parts, is_fused) for parts in halves):
                if size == LANE or blocks.vmem_bytes(head_size, value_bytes) <= self.vmem_kib << 10:
                    return blocks
            most = _rounded_up(most / 2, LANE)


TUNING = {
    "v2": Tuning(block=0),
    "v3": Tuning(block=0),
    "v4": Tuning(),
    "v5e": Tuning(
        _ASYNC_GATHERS + _DATA_PARALLEL_OVERLAP,
        vmem_kib=96 * 1024,
        block=2048,
        fused_from=8192,
        offloads=True,
    ),
    "v5p": Tuning(_DATA_PARALLEL_OVERLAP, scatters=True),
    "v6e": Tuning(
        _REDUCE_SCATTER_LAYOUT + _DATA_PARALLEL_OVERLAP,
        _NO_COLLECTIVE_MATMUL,
        vmem_kib=96 * 1024,
        block=2048,
        fused_from=0,
        offloads=True,
    ),
    "tpu7x": Tuning(_SPARSE_CORE_COLLECTIVES, vmem_kib=60 * 1024, block=2048, fused_from=0),
}
UNTUNED = Tuning()


def tuning_for(mesh: Mesh) -> Tuning:
    device = mesh.abstract_mesh.abstract_device
    assert device
    kind = device.device_kind
    return next((it for name, it in TUNING.items() if kind in CHIPS[name].kinds), UNTUNED)


def _rounded_up(number: float, unit: int) -> int:
    return unit * math.ceil(number / unit)

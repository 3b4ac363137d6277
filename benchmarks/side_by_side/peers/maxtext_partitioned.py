"""Partitions MaxText's training step over virtual devices, and has XLA write the result down.

    python maxtext_partitioned.py DEVICES FOLDER CONFIG KEY=VALUE ...

This is its own `train_compile`, with the CPU's compiler, and the same stand-in for attention as
tpuflow's side has.
"""

import sys

import jax

devices, folder, *arguments = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", int(devices))

from maxtext.layers.attention_op import AttentionOp  # noqa: E402
from maxtext.trainers.pre_train import train_compile  # noqa: E402
from maxtext.utils import maxtext_utils  # noqa: E402


def virtual_mesh(config):
    grid = maxtext_utils.create_device_mesh(config, jax.devices())
    return jax.sharding.Mesh(grid, config.mesh_axes, (jax.sharding.AxisType.Auto,) * grid.ndim)


def no_attention(_, query, key, value, *__, **___):
    return query * (key * value).repeat(query.shape[2] // key.shape[2], 2)


def partition(step, args, kwargs, mesh, inputs, outputs, static, donated, _, rules):
    jitted = jax.jit(
        step,
        in_shardings=inputs,
        out_shardings=outputs,
        static_argnums=static,
        donate_argnums=donated,
    )
    with jax.set_mesh(mesh), rules:
        lowered = jitted.trace(*args, **kwargs).lower(lowering_platforms=("tpu",))
    dump = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"}
    return lowered.compile(dump | {"xla_backend_optimization_level": 0})


AttentionOp.__call__ = no_attention
train_compile.get_topology_mesh, train_compile.jit_and_compile = virtual_mesh, partition
train_compile.main([sys.argv[0], *arguments])

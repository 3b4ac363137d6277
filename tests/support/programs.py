"""A job's programs for slices that are not there. None of this needs libtpu."""

import tempfile
from pathlib import Path
from unittest import mock

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from support import hlo
from tpuflow.parallel.kernels import KERNELS, Kernels
from tpuflow.parallel.sharding import make_mesh
from tpuflow.planner.compiler import Question
from tpuflow.planner.compiling import traced_program

# JAX's name for each chip, and the cores of one device.
DEVICES = {
    "v5e": ("TPU v5 lite", 1),
    "v5p": ("TPU v5", 2),
    "v6e": ("TPU v6 lite", 1),
    "tpu7x": ("TPU7x", 1),
}


def lowered(program, settings, spec):
    """What JAX would hand to the TPU compiler, with its Mosaic kernels."""
    shape, device = settings.mesh_shape, DEVICES[settings.hardware.chip.name]
    mesh = AbstractMesh(
        tuple(shape.values()),
        tuple(shape),
        (AxisType.Auto,) * len(shape),
        abstract_device=AbstractDevice(*device, "tpu"),
    )
    with jax.sharding.use_abstract_mesh(mesh):
        traced = traced_program(Question(program=program, settings=settings, spec=spec), mesh)
        return traced.lower(lowering_platforms=("tpu",))


def counted(program, settings, spec):
    """What one device computes and sends, with virtual devices for chips, and no attention."""
    mesh = make_mesh(settings.mesh_shape, jax.devices()[: settings.hardware.devices])
    with mock.patch.dict(KERNELS, cpu=Kernels(_no_attention)):
        traced = traced_program(Question(program=program, settings=settings, spec=spec), mesh)
    return partitioned(traced)


def partitioned(traced):
    # Lowered for a CPU, a program would gather bfloat16 weights as float32.
    program = traced.lower(lowering_platforms=("tpu",))
    with tempfile.TemporaryDirectory() as folder:
        program.compile({"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"})
        # There is none for a program that has been compiled before, and so is in the cache.
        [dump] = Path(folder).glob("*after_spmd-partitioning*")
        return hlo.count(dump.read_text())


def _no_attention(query, key, value, *_, **__):
    return query * (key * value).repeat(query.shape[2] // key.shape[2], 2)

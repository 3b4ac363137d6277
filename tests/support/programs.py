"""A job's programs for slices that are not there. None of this needs libtpu."""

import tempfile
from pathlib import Path
from unittest import mock

import jax
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from support import hlo
from tpuflow.data.prediction_rows import generates, row_to_predict
from tpuflow.inference.layout import mesh_to_predict, replicas
from tpuflow.parallel.kernels import KERNELS, Kernels
from tpuflow.parallel.sharding import make_mesh
from tpuflow.planner.compiler import Question
from tpuflow.planner.compiling import traced_program

# JAX's name for each chip, and the cores of one device.
DEVICES = {
    "v2": ("TPU v2", 1),
    "v3": ("TPU v3", 1),
    "v4": ("TPU v4", 2),
    "v5e": ("TPU v5 lite", 1),
    "v5p": ("TPU v5", 2),
    "v6e": ("TPU v6 lite", 1),
    "tpu7x": ("TPU7x", 1),
}


def abstract_mesh(chip, shape):
    device = AbstractDevice(*DEVICES[chip], "tpu")
    types = (AxisType.Auto,) * len(shape)
    return AbstractMesh(tuple(shape.values()), tuple(shape), types, abstract_device=device)


def staged(program, settings, spec):
    """The traced program, and what JAX would hand to the TPU compiler, with its Mosaic kernels."""
    mesh = abstract_mesh(settings.hardware.chip.name, settings.mesh_shape)
    with jax.sharding.use_abstract_mesh(_context(program, settings, spec, mesh)):
        traced = traced_program(Question(program=program, settings=settings, spec=spec), mesh)
        return traced, traced.lower(lowering_platforms=("tpu",))


def _context(program, settings, spec, mesh):
    """Prompts are read on a mesh of their own."""
    if program != "predict" or not settings.predict.source:
        return mesh
    mesh = mesh_to_predict(settings, spec, row := row_to_predict(settings.predict, spec), mesh)
    return replicas(mesh)[0] if generates(settings.predict, spec, row) else mesh


def lowered(program, settings, spec):
    return staged(program, settings, spec)[1]


def equations(jaxpr):
    """Also those within loops, calls and kernels."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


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

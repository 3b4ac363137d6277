"""Compiles the training step for TPUs that are not there, and prints what the compiler says."""

import json
import sys
from unittest import mock

import jax

from tpuflow.components.engine.network import Network
from tpuflow.components.plan.compiling import absent_mesh
from tpuflow.components.train import update
from tpuflow.core import attention
from tpuflow.core.schema import Column, Preprocessing, Schema
from tpuflow.core.settings import Settings
from tpuflow.core.sharding import make_mesh
from tpuflow.models.spec import specify

IMAGES = Schema(inputs={"image": Column(kind="image", shape=(32, 32, 3))})


def lowered_for_a_tpu(settings, spec):
    """What JAX would hand to the TPU compiler, on a mesh of CPUs. This needs no libtpu."""
    mesh = make_mesh(settings.mesh_shape, jax.devices()[: settings.hardware.devices])
    network = Network(spec, mesh, "bfloat16", "full", settings.train.quantize)
    with mock.patch.dict(attention.KERNELS, cpu=attention.splash):
        step = update.traced_step(network, settings.train)
    return step.lower(lowering_platforms=("tpu",))


def compile_for(accelerator, model):
    settings = Settings(name="x", accelerator=accelerator, model={"name": model})
    mesh = absent_mesh(settings)
    devices = mesh.devices.flatten()
    spec = specify(settings, Preprocessing(row=IMAGES, classes=tuple("abcdefghij")))
    network = Network(spec, mesh, settings.compute_dtype)
    step = update.compile_step(network, settings.train)
    return {
        "kind": devices[0].device_kind,
        "devices": len(devices),
        "state_bytes": 3 * 4 * sum(shape.size for shape in network.shapes.values()),
        "donated_bytes": step.memory_analysis().alias_size_in_bytes,
        "bfloat16": "bf16[" in step.as_text(),
    }


if __name__ == "__main__":
    print(json.dumps({model: compile_for(sys.argv[1], model) for model in sys.argv[2:]}))

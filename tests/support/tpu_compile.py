"""Compiles the training step for TPUs that are not there, and prints what the compiler says."""

import json
import sys

from tpuflow.config.settings import Settings
from tpuflow.core.schema import Column, Preprocessing, Schema
from tpuflow.engine.network import Network
from tpuflow.models.spec import specify
from tpuflow.planner.compiling import absent_mesh
from tpuflow.training import train_step

IMAGES = Schema(inputs={"image": Column(kind="image", shape=(32, 32, 3))})


def compile_for(accelerator, model):
    settings = Settings(name="x", accelerator=accelerator, model={"name": model})
    mesh = absent_mesh(settings)
    devices = mesh.devices.flatten()
    spec = specify(settings, Preprocessing(row=IMAGES, classes=tuple("abcdefghij")))
    network = Network(spec, mesh, settings.compute_dtype)
    step = train_step.compile_step(network, settings.train)
    return {
        "kind": devices[0].device_kind,
        "devices": len(devices),
        "state_bytes": 3 * 4 * sum(shape.size for shape in network.shapes.values()),
        "donated_bytes": step.memory_analysis().alias_size_in_bytes,
        "bfloat16": "bf16[" in step.as_text(),
    }


if __name__ == "__main__":
    print(json.dumps({model: compile_for(sys.argv[1], model) for model in sys.argv[2:]}))

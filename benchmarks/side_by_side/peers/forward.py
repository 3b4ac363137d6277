"""A stored model's forward pass, compiled already, on one batch that is on the device already."""

import json
import sys
import time

import jax
import jax.numpy as jnp

from tpuflow.checkpoints.loading import load_model
from tpuflow.parallel import sharding
from tpuflow.runs.registry import open_model

size, rows = map(int, sys.argv[2:4])
mesh = sharding.make_mesh({"data": 1, "fsdp": 1, "tensor": 1}, jax.devices()[:1])
network, weights = load_model(open_model(sys.argv[1]), mesh, "float32")
shapes = network.batch_shapes(size, sharding.batch_sharding(mesh))
batch = {name: jnp.ones(like.shape, like.dtype) for name, like in shapes.items()}
inputs = network.task.model_inputs(batch)["inputs"]
forward = jax.jit(lambda weights, inputs: network.bind(weights)(inputs))
jax.block_until_ready(forward(weights, inputs))
began = time.perf_counter()
jax.block_until_ready([forward(weights, inputs) for _ in range(rows // size)])
print(json.dumps({"rows_per_second": rows / (time.perf_counter() - began)}))

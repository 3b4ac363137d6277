"""How a `dlrm` step's time grows when its tables grow tenfold. The two sizes run in turn."""

import json
import statistics
import time

import jax
import numpy as np

from tpuflow.config.settings import Settings
from tpuflow.core.schema import IDS, Column, Preprocessing, Scale, Schema
from tpuflow.engine.network import Network
from tpuflow.models.spec import specify
from tpuflow.parallel import sharding
from tpuflow.training import train_step

ROWS, WIDTH, BATCH, ROUNDS = (500_000, 5_000_000), 64, 2048, 400
jax.config.update("jax_num_cpu_devices", 4)


def stepper(accelerator, rows):
    """Give a function that times a step, on ids from all over the tables."""
    model = {"name": "dlrm", "options": {"width": WIDTH}}
    settings = Settings(name="x", accelerator=accelerator, model=model, train={"batch_size": BATCH})
    row = Schema(inputs={IDS: Column(kind="ids", shape=(2,), names=("user", "item"))}, label="y")
    target = Scale(mean=(0,), deviation=(1,))
    spec = specify(
        settings, Preprocessing(row=row, classes=(), target=target, id_counts=(rows, rows))
    )
    mesh = sharding.make_mesh(settings.mesh_shape, jax.devices()[: settings.hardware.devices])
    network, draw = Network(spec, mesh, "float32"), np.random.default_rng(0)
    step, states = (
        train_step.compile_step(network, settings.train),
        [train_step.initial_state(network, 0)],
    )
    shapes = network.batch_shapes(BATCH, placed := sharding.batch_sharding(mesh))

    def seconds(number):
        batch = {name: np.ones(like.shape, like.dtype) for name, like in shapes.items()}
        batch = jax.device_put(
            batch | {IDS: draw.integers(rows, size=(BATCH, 2), dtype="i4")}, placed
        )
        began = time.perf_counter()
        states.append(jax.block_until_ready(step(states.pop(), batch, np.int32(number)))[0])
        return time.perf_counter() - began

    return seconds


def ratio(accelerator):
    small, large = (stepper(accelerator, rows) for rows in ROWS)
    pairs = [(small(number), large(number)) for number in range(5 + ROUNDS)][5:]
    low, middle, high = statistics.quantiles(b / a for a, b in pairs)
    return {
        "ratio": middle,
        "quartiles": [low, high],
        "seconds": statistics.median(a for a, _ in pairs),
    }


if __name__ == "__main__":
    print(json.dumps({accelerator: ratio(accelerator) for accelerator in ("cpu-1", "cpu-4")}))

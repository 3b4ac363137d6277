"""tpuflow's own training step on one batch, until it is killed. It notes when each step ends."""

import sys
import time

import jax
import numpy as np

from tpuflow.config.settings_file import load_settings
from tpuflow.core.schema import TEXT, Column, Preprocessing, Schema, input_column
from tpuflow.engine.network import Network
from tpuflow.models.contracts import MASK
from tpuflow.models.spec import specify
from tpuflow.parallel import sharding
from tpuflow.training import train_step

settings = load_settings(sys.argv[1])
rows, column = (
    settings.train.global_batch,
    Column(kind="tokens", shape=(3, settings.data.length), vocabulary=258),
)
spec = specify(settings, Preprocessing(row=Schema(inputs={TEXT: column}), classes=()))
network = Network(spec, sharding.make_mesh(settings.mesh_shape, jax.devices()[:1]), "float32")
step, state = train_step.compile_step(network, settings.train), train_step.initial_state(network, 0)
planes = np.random.default_rng(0).integers(2, 258, (rows, *column.shape), np.int32)
planes[:, -1] = 1
batch = jax.device_put({input_column(TEXT): planes, MASK: np.ones(rows, np.float32)})
with open(sys.argv[2], "w", buffering=1) as ends:
    state, earlier = step(state, batch, np.int32(0))
    while True:
        state, metrics = step(state, batch, np.int32(0))  # one ahead, so that it never waits
        jax.block_until_ready(earlier)
        print(time.time(), file=ends)
        earlier = metrics

"""A model's training as the estimates see it: its weights, and what each row costs."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tpuflow.config.settings import TrainSettings
from tpuflow.core.schema import TEXT
from tpuflow.engine.network import on_one_cpu
from tpuflow.models.layers.lora import SCALES
from tpuflow.models.spec import ModelSpec
from tpuflow.parallel import sharding
from tpuflow.planner.tracing import traced_cost_model
from tpuflow.runs.timings import Timing
from tpuflow.training.optimizers import Optimizer


class MeshShape(NamedTuple):
    data: int
    fsdp: int
    tensor: int


class Choice(NamedTuple):
    mesh: MeshShape
    remat: str
    accumulation: int

    def rows(self, batch_size: int) -> int:
        """Return how many a device works on at once."""
        return batch_size // (self.mesh.data * self.mesh.fsdp * self.accumulation)


class Share(NamedTuple):
    """The weights that lie on one device, apart from tables."""

    trained: float
    frozen: float
    frozen_bytes: float
    converted: float  # of the frozen, those that a step in bfloat16 makes a copy of


def with_length(spec: ModelSpec, length: int) -> ModelSpec:
    """The same model on packed rows of another length."""
    inputs = spec.preprocessing.row.inputs
    column = inputs[TEXT].model_copy(update={"shape": (inputs[TEXT].shape[0], length)})
    row = spec.preprocessing.row.model_copy(update={"inputs": inputs | {TEXT: column}})
    preprocessing = spec.preprocessing.model_copy(update={"row": row})
    return spec.model_copy(update={"preprocessing": preprocessing})


class Workload:
    def __init__(
        self, spec: ModelSpec, train: TrainSettings | None = None, timings: Sequence[Timing] = ()
    ) -> None:
        network = on_one_cpu(spec, "bfloat16", "full")
        self.spec, self.timings = spec, timings
        # What a model states of itself leaves out all else that a custom forward pass does.
        stated = spec.make_config().cost_model(network.task.signature)
        is_whole = not network.task.custom.has("forward")
        self.cost_model = stated if stated and is_whole else traced_cost_model(network)
        self.row_bytes = spec.preprocessing.row.row_bytes
        self._weights = collections.Counter(
            (
                shape.shape,
                network.axes[name],
                name in network.trainable,
                shape.dtype,
                name.endswith(SCALES),
            )
            for name, shape in network.shapes.items()
            if name not in network.tables
        )
        self._tables = [network.shapes[name].shape for name in network.tables]
        self.share = functools.cache(self._share)
        one = MeshShape(1, 1, 1)
        self.parameters = int(sum(self.share(one)[:2]) + self.table_share(one))
        # That its weights take to predict with: in bfloat16, unless they are held in less.
        _, frozen, frozen_bytes, _ = self.share(one)
        self.least_bytes = 2 * self.parameters - max(0, 2 * frozen - frozen_bytes)
        state = Optimizer(network, train or TrainSettings()).shapes().get("optimizer", {}).values()
        total = sum(like.size * like.dtype.itemsize for like in state)
        self.optimizer_bytes = total / max(1, self.share(one).trained)  # for each trained weight
        # Of the whole state in training. A table has the sums of Adagrad beside it.
        self.trained_bytes = (4 + self.optimizer_bytes) * self.share(one).trained
        self.frozen_bytes, self.table_bytes = frozen_bytes, 8 * self.table_share(one)

    def table_share(self, mesh: MeshShape) -> float:
        """The values of embedding tables that lie on one device."""
        sizes, axes = mesh._asdict(), (sharding.ROWS, None)
        return sum(math.prod(shape) / sharding.shares(sizes, shape, axes) for shape in self._tables)

    def _share(self, mesh: MeshShape) -> Share:
        sizes, trained, frozen, size, converted = mesh._asdict(), 0.0, 0.0, 0.0, 0.0
        for (shape, axes, is_trained, dtype, is_scales), count in self._weights.items():
            held = count * math.prod(shape) / sharding.shares(sizes, shape, axes)
            if is_trained:
                trained += held
                continue
            frozen += 0 if is_scales else held * (2 if dtype == "uint8" else 1)
            size += held * dtype.itemsize
            converted += held * (dtype == "float32" and not is_scales)
        return Share(trained, frozen, size, converted)

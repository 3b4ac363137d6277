"""What the engine asks of a model and of a task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa

from tpuflow.core.errors import InputError
from tpuflow.core.manifests import Record
from tpuflow.core.schema import Column

Arrays = dict[str, Any]  # NumPy on a host, JAX on devices; rows along the first axis
Forward = Callable[[Arrays], Any]
MASK = "mask"  # in every batch: 1 for a real row, 0 for padding


@dataclass(frozen=True)
class Signature:
    """What goes into a model, and how many numbers come out for a row."""

    inputs: Mapping[str, Column]
    outputs: int

    def image(self, model: str) -> tuple[str, tuple[int, ...]]:
        """Return the name and shape of the one image, for a model that reads nothing else."""
        kinds = [column.kind for column in self.inputs.values()]
        if kinds != ["image"]:
            found = ", ".join(f"{name} ({column.kind})" for name, column in self.inputs.items())
            raise InputError(
                f"model.name: {model} reads one image, but the data has {found}. "
                "Use mlp, or choose an image with data.input."
            )
        [(name, column)] = self.inputs.items()
        return name, column.shape


class ModelConfig(Record):
    """A model's options.

    A model is an `nnx.Module` with a `Config` of this kind, a table `SIZES` of named options, and
    `__init__(config, signature, *, dtype, rngs)`. It is called with a dict of float inputs.
    """

    def fit(self, signature: Signature) -> Self:
        """Fill in the options that follow from the data, or refuse data that does not suit."""
        return self


class Confusion(Record):
    classes: tuple[str, ...]
    counts: tuple[tuple[int, ...], ...]  # a row for each true class


class Measures(Record):
    metrics: dict[str, float]
    confusion: Confusion | None = None


class Task(Protocol):
    """Built from a `Preprocessing`. The methods that take `forward` run under `jax.jit`."""

    signature: Signature

    def encode(self, rows: pa.Table) -> Arrays:
        """Turn prepared rows into compact arrays of a fixed shape."""

    def loss(self, forward: Forward, batch: Arrays) -> tuple[Any, Any]:
        """Return the summed loss and its weight, so that batches can be joined exactly."""

    def tally(self, forward: Forward, batch: Arrays) -> Arrays:
        """Return counts that add up over batches."""

    def summarize(self, totals: Mapping[str, np.ndarray]) -> Measures: ...

    def predict(self, forward: Forward, batch: Arrays) -> Arrays: ...

    def decode(self, outputs: Arrays) -> dict[str, pa.Array]:
        """Turn what `predict` gave into the columns `prediction` and `score`."""

"""What the engine asks of a model and of a task."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.config.settings import PredictSettings
from tpuflow.core import columns
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import Record
from tpuflow.core.schema import ERROR, ID, LABEL, TEXT, WEIGHT, Column, Preprocessing, Schema
from tpuflow.models.cost import CostModel

Arrays = dict[str, Any]  # NumPy on a host, JAX on devices; rows along the first axis
Forward = Any  # the model, with its weights
MASK = "mask"  # in every batch: a row's weight, or 0 for padding
LOT = "lot"  # for guesses: a number from 0 to 1 for each row
SALT = "salt"  # in training alone: random bits for each row, which are new at each step
VECTORS = "vectors"  # for each of the model's tables, those that the task's `lookups` ask for


@dataclass(frozen=True)
class Signature:
    """What goes into a model, and how many numbers come out."""

    inputs: Mapping[str, Column]
    outputs: int
    features: int = 0  # in all inputs together, categories apart
    categories: int = 0  # in all columns together
    per: Literal["row", "token", "pair"] = "row"  # what the outputs are given for
    id_counts: tuple[int, ...] = ()

    def image(self, model: str) -> tuple[str, tuple[int, ...]]:
        """Return the name and shape of the one image, for a model that reads nothing else."""
        if [column.kind for column in self.inputs.values()] != ["image"]:
            found = ", ".join(f"{name} ({column.kind})" for name, column in self.inputs.items())
            raise InputError(
                f"model.name: {model} reads one image, but the data has {found}. Use mlp, or "
                "choose an image with data.input."
            )
        [(name, column)] = self.inputs.items()
        return name, column.shape

    @property
    def length(self) -> int:
        """The number of tokens in a row of text."""
        return self.inputs[TEXT].shape[-1]


class ModelConfig(Record):
    """A model's options.

    A model is an `nnx.Module` with a `Config` of this kind, a table `SIZES` of named options, and
    `__init__(config, signature, *, dtype, rngs)`. It is called with a dict of inputs, and
    its method `embedding` gives a vector for each row of them. If it has an attribute `runtime`,
    the engine sets that to a `Runtime`. Weights under `head` belong to one task and its classes.
    """

    @classmethod
    def changed(cls, base: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """Apply the user's options to those of a size or of a trained model."""
        return base | given

    def fit(self, signature: Signature) -> Self:
        """Fill in the options that follow from the data, or refuse data that does not suit."""
        return self

    def flops_per_token(self, signature: Signature) -> float:
        """Return the work of a forward and a backward pass, or 0 where it is not known."""
        return 0

    def cost_model(self, signature: Signature) -> CostModel | None:
        """Describe training to the plan step, which otherwise works that out roughly by tracing."""
        return None

    def cached_values(self, length: int, more: int) -> int:
        """Return how many numbers it keeps for a row, while it adds tokens to a prompt."""
        return 0

    @property
    def adagrad_rate(self) -> float:
        """The highest learning rate of its tables, if it has any."""
        return 0

    def check_same_weights(self, stored: Self, owner: str) -> None:
        """Refuse weights that were stored with the same settings, and yet would not fit."""


class Confusion(Record):
    classes: tuple[str, ...]
    counts: tuple[tuple[int, ...], ...]  # a row for each true class


class Measures(Record):
    metrics: dict[str, float]
    confusion: Confusion | None = None


class Guess(NamedTuple):
    """A baseline that has learnt only from the labels."""

    model: Callable[[Arrays], Forward]  # what stands in for the model, on one batch
    only_for: str = ""  # the one metric for which it is a baseline

    @classmethod
    def of(cls, outputs: Callable[[Arrays], Any], only_for: str = "") -> "Guess":
        return cls(lambda batch: lambda _: outputs(batch), only_for)


def weights_of(rows: pa.Table) -> np.ndarray:
    return (
        rows[WEIGHT].to_numpy() if WEIGHT in rows.column_names else np.ones(len(rows), np.float32)
    )


def share(total: Any, weight: Any) -> float:
    return float(total / weight) if weight else 0.0


class Task(abc.ABC):
    """The methods that take a batch run under `jax.jit`."""

    signature: Signature
    lacks: tuple[str, ...] = ()  # the metrics that it cannot give for this data

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing, self.row = preprocessing, preprocessing.row

    def open(self, read: Callable[[str], pa.Table]) -> None:  # noqa: B027
        """Take the reader of the preprocessing's `lookups`. It comes before any real row does."""

    def to_score(self) -> "Task":
        """Return the task whose `encode` gives all that `tally` needs."""
        return self

    def guesses(self, train: pa.Table) -> dict[str, Guess]:
        """Return its baselines, by name, from a sample of the train split's labels."""
        return {}

    def to_predict(self, row: Schema, predict: PredictSettings) -> "Task":
        """Return the task that answers such rows."""
        return self

    def no_rows(self) -> pa.Table:
        return columns.arrow_schema(self.row).empty_table()

    @abc.abstractmethod
    def encode(self, rows: pa.Table) -> Arrays:
        """Turn prepared rows into compact arrays of a fixed shape."""

    def lookups(self, batch: Arrays) -> Sequence[Any]:
        """Return the rows that a batch needs of each of the model's tables."""
        return ()

    def tokens(self, batch: Arrays) -> Any:
        """Count a batch's tokens, without padding."""
        return 0

    @abc.abstractmethod
    def loss(self, forward: Forward, batch: Arrays) -> tuple[Any, Any]:
        """Return the summed loss and its weight, so that batches can be joined exactly."""

    @abc.abstractmethod
    def tally(self, forward: Forward, batch: Arrays) -> Arrays:
        """Return counts that add up over batches."""

    @abc.abstractmethod
    def summarize(self, totals: Mapping[str, np.ndarray]) -> Measures: ...

    @abc.abstractmethod
    def predict(self, forward: Forward, batch: Arrays) -> Arrays: ...

    @abc.abstractmethod
    def model_inputs(self, batch: Arrays) -> Arrays:
        """Return what the model, and its `embedding`, is called with."""

    @abc.abstractmethod
    def decode(self, rows: pa.Table, outputs: Arrays) -> pa.Table:
        """Join rows and what `predict` gave: `id`, `prediction`, `score`, `label` and `error`."""


def results(rows: pa.Table, answers: Mapping[str, Any], labels: Any = None) -> pa.Table:
    """A row that could not be read has its error, and no answer."""
    readable = pc.is_null(rows[ERROR])
    given = {name: pc.if_else(readable, values, None) for name, values in answers.items()}
    labels = rows[LABEL] if labels is None else labels
    return pa.table({ID: rows[ID], **given, LABEL: labels, ERROR: rows[ERROR]})


def embeddings(rows: pa.Table, outputs: Arrays) -> pa.Table:
    vectors = outputs["vector"]
    ends = np.arange(len(vectors) + 1, dtype=np.int32) * vectors.shape[1]
    answers = {"prediction": pa.ListArray.from_arrays(ends, vectors.ravel())}
    return results(rows, answers | {"score": pa.nulls(len(rows), pa.float32())})

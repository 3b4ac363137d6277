"""What models and tasks know of each other. `docs/own-code.md` has the contracts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core.errors import InputError
from tpuflow.core.manifests import Record
from tpuflow.core.schema import BETWEEN, ERROR, ID, LABEL, TEXT, WEIGHT, Column
from tpuflow.models.cost import CostModel

Arrays = dict[str, Any]  # NumPy on a host, JAX on devices; rows along the first axis
MASK = "mask"  # in every batch: a row's weight, or 0 for padding
LOT = "lot"  # for guesses: a number from 0 to 1 for each row
SALT = "salt"  # in training alone: random bits for each row, which are new at each step
KEYS = "keys"  # the data of a random key for each row
VECTORS = "vectors"  # for each of the model's tables, those that the task's `lookups` ask for
CATALOGUE = "catalogue"  # outside training: what the task's `catalogue` gives, for all rows alike
MAX_LISTED = 1000  # classes or tags that each get a score, and metrics of their own
GIVES_NAN = "the model gives NaN for it"


@dataclass(frozen=True)
class Signature:
    """What goes into a model, and how many numbers come out."""

    inputs: Mapping[str, Column]
    outputs: int
    features: int = 0  # in all inputs together, categories apart
    categories: int = 0  # in all columns together
    per: Literal["row", "token", "pair"] = "row"  # what the outputs are given for
    id_counts: tuple[int, ...] = ()
    category_counts: tuple[tuple[int, ...], ...] = ()  # by column, the train rows with each
    # Of the user and of the item: the id counts of their categories, and their numbers' features.
    sides: tuple[tuple[tuple[int, ...], int], ...] = ()
    # Of one row of each array that the model is offered, the main input first. Text has none.
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    def image(self, model: str) -> tuple[int, ...]:
        """Return the shape of the one image, for a model that reads nothing else."""
        if [column.kind for column in self.inputs.values()] != ["image"]:
            found = ", ".join(f"{name} ({column.kind})" for name, column in self.inputs.items())
            raise InputError(
                f"model.name: {model} reads one image, but the data has {found}. Use mlp, or "
                "choose an image with data.input."
            )
        [column] = self.inputs.values()
        return column.shape

    @property
    def length(self) -> int:
        """The number of tokens in a row of text."""
        return self.inputs[TEXT].shape[-1]


class ModelConfig(Record):
    """A model's options, where its class names such a `Config`, and perhaps `SIZES` of them."""

    ABSENT: ClassVar[dict[str, Any]] = {}  # what a stored model has, if it lacks these options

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

    @property
    def adagrad_rate(self) -> float:
        """The highest learning rate of its tables, if it has any."""
        return 0

    def check_module(self, module: Any) -> None:
        """Refuse a module that is not the one which these options were stored with."""

    def check_same_weights(self, stored: Self, owner: str) -> None:
        """Refuse weights that were stored with the same settings, and yet would not fit."""


class Confusion(Record):
    classes: tuple[str, ...]
    counts: tuple[tuple[int, ...], ...]  # a row for each true class


class Curve(Record):
    """Of one class or tag, from the highest threshold down."""

    thresholds: tuple[float, ...]
    false_positive_rate: tuple[float, ...]
    recall: tuple[float, ...]
    precision: tuple[float, ...]


class Measures(Record):
    metrics: dict[str, float]
    confusion: Confusion | None = None
    by_label: dict[str, dict[str, float]] = {}  # of each class, tag or target
    curves: dict[str, Curve] = {}
    reliability: tuple[tuple[float, float], ...] = ()  # a probability, and how often it came true

    def joined(self, more: "Measures") -> "Measures":
        by_label = {name: it | more.by_label.get(name, {}) for name, it in self.by_label.items()}
        changes = {"metrics": self.metrics | more.metrics, "curves": more.curves}
        return self.model_copy(update=changes | {"by_label": by_label})


class Calibration(Record):
    """What turns a classifier's logits into probabilities, and those into decisions."""

    scale: tuple[float, ...] = (1,)  # one for all, or one for each tag
    shift: tuple[float, ...] = (0,)
    boosts: tuple[float, ...] = (1,)  # the class whose probability times this is highest wins
    threshold: float = 0.5  # of a tag. For two classes, what the boosts come to

    def arrays(self) -> Arrays:
        return {name: np.array(values, np.float32) for name, values in self}


def weights_of(rows: pa.Table) -> np.ndarray:
    return (
        rows[WEIGHT].to_numpy() if WEIGHT in rows.column_names else np.ones(len(rows), np.float32)
    )


def with_nan_errors(rows: pa.Table, outputs: Arrays) -> pa.Table:
    """The class or the token that is picked from NaN looks like any other."""
    checked = [outputs["prediction"]] if "prediction" in outputs else outputs.values()
    floats = (np.asarray(it, np.float32) for it in checked if it.dtype.kind not in "biu")
    has_nan = np.any(
        [np.zeros(len(rows)), *(np.isnan(it).reshape(len(rows), -1).any(1) for it in floats)], 0
    )
    errors = pc.coalesce(rows[ERROR], pc.if_else(has_nan, GIVES_NAN, None))
    return rows.set_column(rows.column_names.index(ERROR), ERROR, errors)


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
    labels = pc.replace_substring(rows[LABEL], BETWEEN, ", ")
    return results(rows, answers | {"score": pa.nulls(len(rows), pa.float32())}, labels)

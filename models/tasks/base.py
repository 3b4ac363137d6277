"""What the engine asks of a task. The methods that take a batch run under `jax.jit`."""

import abc
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from tpuflow.config.settings import PredictSettings, augmentations_in
from tpuflow.core import columns
from tpuflow.core.errors import InputError
from tpuflow.core.schema import ID, Preprocessing, Schema, input_column
from tpuflow.models.calling import Bound, call
from tpuflow.models.contracts import KEYS, MASK, SALT, Arrays, Calibration, Measures, Signature
from tpuflow.models.tasks import mixup
from tpuflow.models.tasks.custom import Definition
from tpuflow.models.tasks.inputs import Inputs

_IMAGES, _SALT, _KEYS, _MIXUP = range(
    2**31, 2**31 + 4
)  # keep these keys apart from the microbatches'
_OWN = "own "  # starts the names of a custom task's totals


class Outputs(NamedTuple):
    main: Any  # as the built-in task needs them
    more: tuple[Any, ...] = ()  # for a custom loss
    are_members: bool = False  # of an ensemble, along the first axis, each with its own loss


class Compared(NamedTuple):
    """What `loss` and a metric get, and the weight of each row or token."""

    outputs: Any
    labels: Any
    weights: jax.Array


class Guess(NamedTuple):
    """A baseline that has learnt only from the labels."""

    outputs: Callable[[Arrays], Any]  # in place of the model's, for one batch
    only_for: str = ""  # the one metric for which it is a baseline


# From a weight for each observed row, and whether to draw curves.
Ranker = Callable[[np.ndarray, bool], Measures]


class Task(abc.ABC):
    signature: Signature
    lacks: tuple[str, ...] = ()  # the metrics that it cannot give for this data
    augments = False  # images, by default. A number to learn may well be a place or a brightness
    calibrates = False
    has_row_outputs = False  # as one array, so that it can use ensembles and name its worst rows
    observed_values = 0  # that `observe` gives for each row

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing, self.row = preprocessing, preprocessing.row
        self.inputs, self.custom = Inputs(preprocessing), Definition()
        self.calibration = Calibration().arrays()

    def extend(self, reference: str) -> None:
        """Take a user's loss, metrics and forward pass."""
        self.custom = Definition(reference, self.preprocessing.classes)

    def calibrated(self, calibration: Arrays) -> Self:
        task = copy.copy(self)
        task.calibration = calibration
        return task

    def calibrate(self, outputs: np.ndarray, batch: Arrays) -> Calibration:
        """On the host, from all rows of validation. There may be none."""
        raise NotImplementedError

    # From rows to a batch

    def open(self, read: Callable[[str], pa.Table]) -> None:  # noqa: B027
        """Take the reader of the preprocessing's `lookups`. It comes before any real row does."""

    def to_score(self) -> "Task":
        """Return the task whose `encode` gives all that `tally` needs."""
        return self

    def to_predict(self, row: Schema, predict: PredictSettings) -> "Task":
        """Return the task that answers such rows."""
        return self

    def catalogue(self) -> Arrays:
        """Return arrays that every batch needs whole. Until `open`, only their shapes count."""
        return {}

    def no_rows(self) -> pa.Table:
        return columns.arrow_schema(self.row).empty_table()

    def encode(self, rows: pa.Table) -> Arrays:
        """Turn prepared rows into compact arrays of a fixed shape."""
        return self.inputs.encode(rows)

    def example(self, rows: int) -> Arrays:
        """A batch of made-up rows, which is the same each time."""
        empty = self.encode(self.no_rows())
        batch = {name: np.zeros((rows, *a.shape[1:]), a.dtype) for name, a in empty.items()}
        keys = np.arange(2 * rows, dtype=np.uint32).reshape(rows, 2)
        batch |= self.inputs.example(rows) | {MASK: np.ones(rows, np.float32), KEYS: keys}
        return jax.tree.map(jnp.asarray, batch)

    def for_training(self, batch: Arrays, key: jax.Array, augment: str = "auto") -> Arrays:
        """Add all that is drawn anew at each step. It is drawn by row, so no mesh changes it."""
        rows = len(batch[MASK])
        keys = jax.random.split(jax.random.fold_in(key, _KEYS), rows)
        drawn = {SALT: jax.random.bits(jax.random.fold_in(key, _SALT), (rows,))}
        drawn[KEYS] = jax.random.key_data(keys)
        if augment == "none" or (augment == "auto" and not (self.augments or self.row.processor)):
            return batch | drawn
        names = augmentations_in(augment)
        varied = batch | self.inputs.augmented(batch, jax.random.fold_in(key, _IMAGES), names)
        if "mixup" in names:
            images = list(map(input_column, self.row.inputs))
            varied = mixup.mixed(varied, images, jax.random.fold_in(key, _MIXUP))
        return varied | drawn

    def lookups(self, batch: Arrays) -> Sequence[Any]:
        """Return the rows that a batch needs of each of the model's tables."""
        return ()

    def tokens(self, batch: Arrays) -> Any:
        """Count a batch's tokens, without padding."""
        return 0

    # From a batch to outputs

    def model_inputs(self, batch: Arrays) -> Arrays:
        """Return what the model, and its `embedding`, is offered. The main input is the first."""
        return self.inputs.named(batch)

    def outputs(self, model: Bound, batch: Arrays) -> Outputs:
        trains_members = SALT in batch and self.has_row_outputs and not self.custom.has("forward")
        if trains_members and hasattr(model, "ensemble"):
            members = call(model.ensemble, self.model_inputs(batch))
            return Outputs(jax.vmap(lambda it: self.checked(it, batch), 1)(members), (), True)
        result = self._forward(model, batch)
        has_more = isinstance(result, tuple) and len(result) > 1 and self.custom.has("loss")
        main, *more = result if has_more else [result]
        return Outputs(self.checked(main, batch), tuple(more))

    def checked(self, outputs: Any, batch: Arrays) -> Any:
        rows, count = len(batch[MASK]), self.signature.outputs
        shape = getattr(outputs, "shape", None)
        if shape == (rows, count) or (shape, count) == ((rows,), 1):
            return outputs.reshape(rows, count)
        fix = "Give its constructor a parameter `outputs`, and end with a layer of that size."
        raise self.misfit(outputs, (rows, count), fix)

    def misfit(self, outputs: Any, needed: tuple[int, ...], fix: str) -> InputError:
        shape = getattr(outputs, "shape", None)
        found = f"a {type(outputs).__name__}" if shape is None else f"an array {shape}"
        who = "task: its forward" if self.custom.has("forward") else "model.name: the model"
        fix = "Only a task's own `loss` can use more." if isinstance(outputs, tuple) else fix
        return InputError(
            f"{who} returns {found} for {needed[0]} rows, where the task needs {needed}. {fix}"
        )

    def _forward(self, model: Bound, batch: Arrays) -> Any:
        if self.custom.has("forward"):
            return self.custom.run("forward", model, self.model_inputs(batch), batch)
        return call(model, self.model_inputs(batch))

    # From outputs to losses and metrics

    def compared(self, outputs: Any, batch: Arrays) -> Compared:
        """In the terms in which users write a loss."""
        raise NotImplementedError

    @abc.abstractmethod
    def loss(self, outputs: Any, batch: Arrays) -> tuple[jax.Array, jax.Array]:
        """Return the loss and the weight of each row or token."""

    def losses(self, outputs: Outputs, batch: Arrays) -> tuple[Arrays, jax.Array]:
        """Return the loss and the metrics to log, for each row or token, and the weights."""
        if outputs.are_members:
            each = jax.vmap(lambda one: self.losses(Outputs(one), batch))(outputs.main)
            return jax.tree.map(lambda it: it.mean(0), each)
        if mixup.SHARE in batch:
            return mixup.losses(lambda one: self.losses(outputs, one), batch)
        values, weights = self._custom_values(outputs, batch, self.custom.logged)
        if "loss" not in values:
            values["loss"], weights = self.loss(outputs.main, batch)
        return values, weights

    @abc.abstractmethod
    def tally(self, outputs: Any, batch: Arrays) -> Arrays:
        """Return counts that add up over batches."""

    def totals(self, outputs: Outputs, batch: Arrays) -> Arrays:
        values, weights = self._custom_values(outputs, batch, self.custom.names)
        if values and self.row.is_packed:  # the weights of turns are for training alone
            weights = (weights > 0).astype(weights.dtype)
        sums = {_OWN + name: weighted_sum(each, weights) for name, each in values.items()}
        return self.tally(outputs.main, batch) | sums | ({_OWN: weights.sum()} if sums else {})

    @abc.abstractmethod
    def summarize(self, totals: Mapping[str, np.ndarray]) -> Measures: ...

    def measures(self, totals: Mapping[str, np.ndarray]) -> Measures:
        base = self.summarize({n: it for n, it in totals.items() if not n.startswith(_OWN)})
        names = self.custom.names
        declared = {n: self.custom.metric(n, totals[_OWN + n], totals[_OWN]) for n in names}
        return base.model_copy(update={"metrics": declared | base.metrics | declared})

    def observe(self, outputs: Any, batch: Arrays) -> Arrays:
        """Return what metrics that do not add up need of each row."""
        return {}

    def ranker(self, observed: Arrays) -> Ranker:
        """On the host. It is asked for many choices of the same rows."""
        raise NotImplementedError

    def units(self, rows: pa.Table) -> pa.Array:
        """Where too many rows are observed, a sample is taken by these."""
        return rows[ID].combine_chunks()

    def guesses(self, train: pa.Table) -> dict[str, Guess]:
        """Return its baselines, by name, from a sample of the train split's labels."""
        return {}

    def _custom_values(self, outputs: Outputs, batch: Arrays, names: Sequence[str]) -> Any:
        if not names:
            return {}, None
        main, labels, weights = self.compared(outputs.main, batch)
        given = (main, *outputs.more) if outputs.more else main
        return {n: self.custom.values(n, given, labels, weights.shape) for n in names}, weights

    # From outputs to predictions

    def answers(self, model: Bound, batch: Arrays) -> Arrays:
        return self.predict(self.outputs(model, batch).main, batch)

    def embedded(self, model: Bound, batch: Arrays) -> jax.Array:
        return call(model.embedding, self.model_inputs(batch))

    @abc.abstractmethod
    def predict(self, outputs: Any, batch: Arrays) -> Arrays: ...

    @abc.abstractmethod
    def decode(self, rows: pa.Table, outputs: Arrays) -> pa.Table:
        """Join rows and what `predict` gave: `id`, `prediction`, `score`, `label` and `error`."""


def weighted_sum(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Over rows or tokens. One of padding adds nothing, even if its value is NaN."""
    over = tuple(range(weights.ndim))
    weights = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
    return (jnp.where(weights > 0, values, 0) * weights).sum(over)


def share(total: Any, weight: Any) -> float:
    return float(total / weight) if weight else 0.0

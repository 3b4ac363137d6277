"""The task `classify`: one class for each row."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core.schema import LABEL, Preprocessing
from tpuflow.core.spellings import plain_label
from tpuflow.models.contracts import (
    LOT,
    MASK,
    Arrays,
    Confusion,
    Forward,
    Guess,
    Measures,
    Task,
    results,
    weights_of,
)
from tpuflow.models.tasks.inputs import Inputs

MAX_CONFUSION_CLASSES = 100
UNKNOWN = -1  # a class that the model never saw: no prediction can match it
UNKNOWN_LOSS = 36.0  # for such a row: as scikit-learn charges for a probability of zero


class Classify(Task):
    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        self._classes = pa.array(preprocessing.classes, pa.string())
        self.inputs = Inputs(preprocessing)
        self.signature = self.inputs.signature(len(preprocessing.classes))

    def encode(self, rows: pa.Table) -> Arrays:
        labels = self._numbers(rows).fill_null(UNKNOWN).to_numpy()
        return self.inputs.encode(rows) | {LABEL: labels.astype(np.int32)}

    def model_inputs(self, batch: Arrays) -> Arrays:
        return self.inputs.scale(batch)

    def compared(self, outputs: jax.Array, batch: Arrays) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the logits, the classes' numbers, and which rows count."""
        weights = batch[MASK] * (batch[LABEL] != UNKNOWN)
        return outputs.astype(jnp.float32), jnp.maximum(batch[LABEL], 0), weights

    def loss(self, forward: Forward, batch: Arrays) -> tuple[Any, Any]:
        return _cross_entropy(self._logits(forward, batch), batch)

    def tally(self, forward: Forward, batch: Arrays) -> Arrays:
        logits, count = self._logits(forward, batch), len(self._classes)
        real, truth, guess = batch[MASK], batch[LABEL], logits.argmax(-1)

        def by_class(classes: jax.Array, weights: jax.Array, size: int = count) -> jax.Array:
            return jnp.zeros(size).at[jnp.maximum(classes, 0)].add(weights * (classes >= 0))

        loss, weight = _cross_entropy(logits, batch)
        counts = {
            "loss": loss + UNKNOWN_LOSS * (real.sum() - weight),
            "rows": real.sum(),
            "true": by_class(truth, real),
            "guessed": by_class(guess, real),
            "right": by_class(truth, real * (truth == guess)),
        }
        if count <= MAX_CONFUSION_CLASSES:  # of rows, whatever their weights
            pairs = by_class(truth * count + guess, 1.0 * (real > 0), count**2)
            counts["confusion"] = pairs.reshape(count, count)
        return counts

    def guesses(self, train: pa.Table) -> dict[str, Guess]:
        numbers, count = self._numbers(train).fill_null(UNKNOWN).to_numpy(), len(self._classes)
        totals = np.bincount(numbers + 1, weights_of(train), count + 1)[1:]
        shares = (totals + 1e-9) / (totals + 1e-9).sum()
        logits, ends = np.log(shares).astype(np.float32), shares.cumsum().astype(np.float32)
        return {
            "always the commonest class": Guess.of(
                lambda batch: jnp.broadcast_to(logits, (len(batch[LOT]), count))
            ),
            # One class alone has so poor an F1 that a coin beats it.
            "a class at random": Guess.of(
                lambda batch: jax.nn.one_hot(jnp.searchsorted(ends, batch[LOT]), count), "macro_f1"
            ),
        }

    def summarize(self, totals: Mapping[str, np.ndarray]) -> Measures:
        seen = totals["true"] + totals["guessed"]
        metrics = {
            "accuracy": totals["right"].sum() / totals["rows"],
            "macro_f1": np.mean(2 * totals["right"][seen > 0] / seen[seen > 0]),
            "loss": totals["loss"] / totals["rows"],
        }
        confusion = None
        if "confusion" in totals:
            counts = totals["confusion"].astype(int).tolist()
            confusion = Confusion(classes=self.preprocessing.classes, counts=counts)
        return Measures(metrics={k: float(v) for k, v in metrics.items()}, confusion=confusion)

    def predict(self, forward: Forward, batch: Arrays) -> Arrays:
        logits = self._logits(forward, batch)
        return {"index": logits.argmax(-1), "score": jax.nn.softmax(logits).max(-1)}

    def decode(self, rows: pa.Table, outputs: Arrays) -> pa.Table:
        answers = {
            "prediction": self._classes.take(outputs["index"]),
            "score": pa.array(outputs["score"], pa.float32()),
        }
        spelled = pc.coalesce(self._classes.take(self._numbers(rows)), rows[LABEL])
        return results(rows.set_column(rows.column_names.index(LABEL), LABEL, spelled), answers)

    def _numbers(self, rows: pa.Table) -> pa.ChunkedArray:
        """The number of each row's class, also where its file spells that otherwise."""
        labels = rows[LABEL]
        if (numbers := pc.index_in(labels, self._classes)).null_count == labels.null_count:
            return numbers
        distinct = pc.unique(labels).drop_null()
        found = [self._by_spelling.get(plain_label(name)) for name in distinct.to_pylist()]
        return pc.coalesce(numbers, pa.array(found, pa.int32()).take(pc.index_in(labels, distinct)))

    @functools.cached_property
    def _by_spelling(self) -> dict[str, int | None]:
        numbers: dict[str, int | None] = {}
        for number, name in enumerate(map(plain_label, self.preprocessing.classes)):
            numbers[name] = None if name in numbers else number
        return numbers

    def _logits(self, forward: Forward, batch: Arrays) -> jax.Array:
        return forward(self.inputs.scale(batch)).astype(jnp.float32)


def _cross_entropy(logits: jax.Array, batch: Arrays) -> tuple[jax.Array, jax.Array]:
    weights = batch[MASK] * (batch[LABEL] != UNKNOWN)
    truth = jax.nn.one_hot(batch[LABEL], logits.shape[-1])
    losses = -(truth * jax.nn.log_softmax(logits)).sum(-1)
    return (losses * weights).sum(), weights.sum()

"""The task `classify`: one class for each row."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core.schema import LABEL, Preprocessing
from tpuflow.core.spellings import plain_label
from tpuflow.models.contracts import LOT, MASK, Arrays, Confusion, Measures, results, weights_of
from tpuflow.models.tasks.base import Compared, Guess, Task

MAX_CONFUSION_CLASSES = 100
UNKNOWN = -1  # a class that the model never saw: no prediction can match it
UNKNOWN_LOSS = 36.0  # for such a row: as scikit-learn charges for a probability of zero


class Classes:
    """Numbers the labels of rows, also where their file spells them otherwise."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = pa.array(names, pa.string())

    def indices(self, rows: pa.Table) -> np.ndarray:
        return self.numbers(rows).fill_null(UNKNOWN).to_numpy().astype(np.int32)

    def numbers(self, rows: pa.Table) -> pa.ChunkedArray:
        labels = rows[LABEL]
        if (numbers := pc.index_in(labels, self.names)).null_count == labels.null_count:
            return numbers
        distinct = pc.unique(labels).drop_null()
        found = [self._by_spelling.get(plain_label(name)) for name in distinct.to_pylist()]
        return pc.coalesce(numbers, pa.array(found, pa.int32()).take(pc.index_in(labels, distinct)))

    @functools.cached_property
    def _by_spelling(self) -> dict[str, int | None]:
        numbers: dict[str, int | None] = {}
        for number, name in enumerate(map(plain_label, self.names.to_pylist())):
            numbers[name] = None if name in numbers else number
        return numbers


class Classify(Task):
    augments = True

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        self._classes = Classes(preprocessing.classes)
        self.signature = self.inputs.signature(len(preprocessing.classes))

    def encode(self, rows: pa.Table) -> Arrays:
        return self.inputs.encode(rows) | {LABEL: self._classes.indices(rows)}

    def compared(self, outputs: jax.Array, batch: Arrays) -> Compared:
        weights = batch[MASK] * (batch[LABEL] != UNKNOWN)
        return Compared(outputs.astype(jnp.float32), jnp.maximum(batch[LABEL], 0), weights)

    def loss(self, outputs: jax.Array, batch: Arrays) -> tuple[jax.Array, jax.Array]:
        logits, labels, weights = self.compared(outputs, batch)
        truth = jax.nn.one_hot(labels, logits.shape[-1])
        return -(truth * jax.nn.log_softmax(logits)).sum(-1), weights

    def tally(self, outputs: jax.Array, batch: Arrays) -> Arrays:
        logits, count = outputs.astype(jnp.float32), self.signature.outputs
        real, truth, guess = batch[MASK], batch[LABEL], logits.argmax(-1)

        def by_class(classes: jax.Array, weights: jax.Array, size: int = count) -> jax.Array:
            return jnp.zeros(size).at[jnp.maximum(classes, 0)].add(weights * (classes >= 0))

        losses, weights = self.loss(logits, batch)
        counts = {
            "loss": (losses * weights).sum() + UNKNOWN_LOSS * (real - weights).sum(),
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
        numbers, count = self._classes.indices(train), self.signature.outputs
        totals = np.bincount(numbers + 1, weights_of(train), count + 1)[1:]
        shares = (totals + 1e-9) / (totals + 1e-9).sum()
        logits, ends = np.log(shares).astype(np.float32), shares.cumsum().astype(np.float32)
        return {
            "always the commonest class": Guess(
                lambda batch: jnp.broadcast_to(logits, (len(batch[LOT]), count))
            ),
            # One class alone has so poor an F1 that a coin beats it.
            "a class at random": Guess(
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

    def predict(self, outputs: jax.Array, batch: Arrays) -> Arrays:
        logits = outputs.astype(jnp.float32)
        return {"index": logits.argmax(-1), "score": jax.nn.softmax(logits).max(-1)}

    def decode(self, rows: pa.Table, outputs: Arrays) -> pa.Table:
        answers = {
            "prediction": self._classes.names.take(outputs["index"]),
            "score": pa.array(outputs["score"], pa.float32()),
        }
        spelled = pc.coalesce(self._classes.names.take(self._classes.numbers(rows)), rows[LABEL])
        return results(rows.set_column(rows.column_names.index(LABEL), LABEL, spelled), answers)

"""The task `regress`: one number for each row.

The model gives deviations from the train split's mean or, for the gamma and Poisson losses, the
logarithm of the ratio to it.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from jax.scipy.special import xlogy

from tpuflow.core.columns import numeric_labels
from tpuflow.core.schema import LABEL, Preprocessing
from tpuflow.models.contracts import MASK, Arrays, Measures, results, weights_of
from tpuflow.models.tasks.base import Compared, Guess, Task

RATIO, MAX_LOG = "ratio", 30


class Regress(Task):
    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        assert preprocessing.target
        [self._mean], [self._deviation] = preprocessing.target.mean, preprocessing.target.deviation
        self._loss = preprocessing.loss
        self.signature = self.inputs.signature(1)

    def encode(self, rows: pa.Table) -> Arrays:
        labels = (numeric_labels(rows) - self._mean) / self._deviation
        arrays = {LABEL: labels.astype(np.float32)}
        if self._loss != "squared":  # for float32 would lose a small label beside the mean
            arrays[RATIO] = (numeric_labels(rows).clip(0) / self._mean).astype(np.float32)
        return self.inputs.encode(rows) | arrays

    def compared(self, outputs: jax.Array, batch: Arrays) -> Compared:
        """In the label's own unit."""
        weights = batch[MASK] * jnp.isfinite(batch[LABEL])
        both = outputs[:, 0].astype(jnp.float32), jnp.where(weights > 0, batch[LABEL], 0)
        values, labels = (self._mean + self._deviation * standard for standard in both)
        return Compared(values, labels, weights)

    def loss(self, outputs: jax.Array, batch: Arrays) -> tuple[jax.Array, jax.Array]:
        if self._loss == "squared":
            errors = _values(outputs) - jnp.nan_to_num(batch[LABEL])
            return errors**2, batch[MASK] * jnp.isfinite(batch[LABEL])
        logs, ratios = _values(outputs).clip(-MAX_LOG, MAX_LOG), batch[RATIO]
        if self._loss == "gamma":  # half the deviance of each
            losses = ratios * jnp.exp(-logs) + logs - jnp.log(jnp.maximum(ratios, 1e-30)) - 1
        else:
            losses = jnp.exp(logs) - ratios * logs + xlogy(ratios, ratios) - ratios
        return losses, batch[MASK]

    def tally(self, outputs: jax.Array, batch: Arrays) -> Arrays:
        counts = batch[MASK] * jnp.isfinite(batch[LABEL])
        truth, values = jnp.nan_to_num(batch[LABEL]), _values(outputs)
        if self._loss != "squared":
            values = (self._ratios(values) - 1) * (self._mean / self._deviation)
        error = values - truth
        terms = {"rows": 1, "squared": error**2, "absolute": jnp.abs(error)}
        terms |= {"truth": truth, "truth_squared": truth**2}
        return {name: (counts * term).sum() for name, term in terms.items()}

    def guesses(self, train: pa.Table) -> dict[str, Guess]:
        labels, weights = numeric_labels(train), weights_of(train)
        median = np.quantile(labels, 0.5, weights=weights, method="inverted_cdf")

        def always(value: float, only_for: str = "") -> Guess:
            output = (value - self._mean) / self._deviation
            if self._loss != "squared":
                output = np.log(max(value / self._mean, 1e-12))
            return Guess(lambda batch: jnp.full((len(batch[MASK]), 1), float(output)), only_for)

        mean = float(np.average(labels, weights=weights))
        return {"always the mean": always(mean), "always the median": always(median, "mae")}

    def summarize(self, totals: Mapping[str, np.ndarray]) -> Measures:
        means = {name: float(total / totals["rows"]) for name, total in totals.items()}
        spread = means["truth_squared"] - means["truth"] ** 2
        varies = spread > 1e-6 * means["truth_squared"]
        metrics = {
            "r2": 1 - means["squared"] / spread if varies else 0.0,  # as scikit-learn has it
            "rmse": self._deviation * means["squared"] ** 0.5,
            "mae": self._deviation * means["absolute"],
        }
        return Measures(metrics=metrics)

    def predict(self, outputs: jax.Array, batch: Arrays) -> Arrays:
        outputs = _values(outputs)
        return {"value": outputs if self._loss == "squared" else self._ratios(outputs)}

    def decode(self, rows: pa.Table, outputs: Arrays) -> pa.Table:
        given, scores = outputs["value"].astype(np.float64), pa.nulls(len(rows), pa.float32())
        is_ratio = self._loss != "squared"
        values = self._mean * given if is_ratio else self._mean + self._deviation * given
        if self.preprocessing.is_published:  # as `transformers` scores a single logit
            scores = pa.array(np.exp(-np.logaddexp(0, -values)), pa.float64()).cast(pa.float32())
        answers = {"prediction": pa.array(values), "score": scores}
        return results(rows, answers, pa.array(numeric_labels(rows), from_pandas=True))

    def _ratios(self, logs: jax.Array) -> jax.Array:
        """An unusual row must not get an absurd number from the exponential."""
        return jnp.exp(
            jnp.minimum(logs, np.log(2 * self.preprocessing.largest / self._mean).item())
        )


def _values(outputs: jax.Array) -> jax.Array:
    return outputs[:, 0].astype(jnp.float32)

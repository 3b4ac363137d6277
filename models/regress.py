"""The task `regress`: one number for each row, learnt in deviations from the train split's mean."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from tpuflow.core.columns import numeric_labels
from tpuflow.core.schema import LABEL, Preprocessing
from tpuflow.models.contracts import MASK, Arrays, Forward, Measures, Task, results
from tpuflow.models.inputs import Inputs


class Regress(Task):
    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        assert preprocessing.target
        [self._mean], [self._deviation] = preprocessing.target.mean, preprocessing.target.deviation
        self.inputs = Inputs(preprocessing)
        self.signature = self.inputs.signature(1)

    def encode(self, rows: pa.Table) -> Arrays:
        labels = (numeric_labels(rows) - self._mean) / self._deviation
        return self.inputs.encode(rows) | {LABEL: labels.astype(np.float32)}

    def model_inputs(self, batch: Arrays) -> Arrays:
        return self.inputs.scale(batch)

    def compared(self, outputs: jax.Array, batch: Arrays) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the predictions and the labels in the label's own unit, and which rows count."""
        weights = batch[MASK] * jnp.isfinite(batch[LABEL])
        both = outputs[:, 0].astype(jnp.float32), jnp.where(weights > 0, batch[LABEL], 0)
        values, labels = (self._mean + self._deviation * standard for standard in both)
        return values, labels, weights

    def loss(self, forward: Forward, batch: Arrays) -> tuple[Any, Any]:
        totals = self.tally(forward, batch)
        return totals["squared"], totals["rows"]

    def tally(self, forward: Forward, batch: Arrays) -> Arrays:
        counts = batch[MASK] * jnp.isfinite(batch[LABEL])
        truth = jnp.where(counts > 0, batch[LABEL], 0)
        error = counts * (self._values(forward, batch) - truth)
        terms = {"rows": counts, "squared": error**2, "absolute": jnp.abs(error)}
        terms |= {"truth": truth, "truth_squared": truth**2}
        return {name: values.sum() for name, values in terms.items()}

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

    def predict(self, forward: Forward, batch: Arrays) -> Arrays:
        return {"value": self._values(forward, batch)}

    def decode(self, rows: pa.Table, outputs: Arrays) -> pa.Table:
        values = self._mean + self._deviation * outputs["value"].astype(np.float64)
        answers = {"prediction": pa.array(values), "score": pa.nulls(len(rows), pa.float32())}
        return results(rows, answers, pa.array(numeric_labels(rows), from_pandas=True))

    def _values(self, forward: Forward, batch: Arrays) -> jax.Array:
        return forward(self.inputs.scale(batch))[:, 0].astype(jnp.float32)

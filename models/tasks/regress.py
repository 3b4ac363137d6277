"""The task `regress`: one number or several for each row, or their quantiles.

The model gives deviations from the train split's mean or, for the gamma and Poisson losses, the
logarithm of the ratio to it. Arrays are of (rows, targets), and outputs of (rows, targets, levels).
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from jax.scipy.special import xlogy

from tpuflow.core.columns import target_matrix
from tpuflow.core.schema import LABEL, LOG_LOSSES, Preprocessing
from tpuflow.models.contracts import MASK, Arrays, Measures, results, weights_of
from tpuflow.models.tasks.base import Compared, Guess, Task

RATIO, MAX_LOG = "ratio", 30
_OWN_METRICS = {"quantile": "pinball", "gamma": "gamma_deviance", "poisson": "poisson_deviance"}


class Regress(Task):
    has_row_outputs = True

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        target = preprocessing.target
        assert target
        self._mean, self._deviation = np.array(target.mean), np.array(target.deviation)
        self._loss, self._levels = preprocessing.loss, np.array(preprocessing.levels or [0.5], "f4")
        self._is_log, self._middle = self._loss in LOG_LOSSES, abs(self._levels - 0.5).argmin()
        self.signature = self.inputs.signature(len(self._mean) * len(self._levels))
        self.lacks = tuple(name for loss, name in _OWN_METRICS.items() if loss != self._loss)

    def encode(self, rows: pa.Table) -> Arrays:
        labels = target_matrix(rows, len(self._mean))
        arrays = {LABEL: ((labels - self._mean) / self._deviation).astype(np.float32)}
        if self._is_log:  # for float32 would lose a small label beside the mean
            arrays[RATIO] = (np.nan_to_num(labels).clip(0) / self._mean).astype(np.float32)
        return self.inputs.encode(rows) | arrays

    def compared(self, outputs: jax.Array, batch: Arrays) -> Compared:
        """In the label's own unit."""
        weights = batch[MASK] * jnp.isfinite(batch[LABEL]).all(1)
        both = self._values(outputs)[..., 0], jnp.nan_to_num(batch[LABEL])
        values, labels = (self._mean + self._deviation * standard for standard in both)
        if len(self._mean) == 1:
            return Compared(values[:, 0], labels[:, 0], weights)
        return Compared(values, labels, weights)

    def loss(self, outputs: jax.Array, batch: Arrays) -> tuple[jax.Array, jax.Array]:
        known = jnp.isfinite(batch[LABEL])
        losses = (self._losses(self._values(outputs), batch) * known).sum(1)
        return losses / jnp.maximum(known.sum(1), 1), batch[MASK] * known.mean(1)

    def tally(self, outputs: jax.Array, batch: Arrays) -> Arrays:
        counts = batch[MASK][:, None] * jnp.isfinite(batch[LABEL])
        truth, values = jnp.nan_to_num(batch[LABEL]), self._said(outputs)
        terms = {"rows": 1, "truth": truth, "truth_squared": truth**2}
        terms["loss"] = self._losses(jnp.log(values) if self._is_log else values, batch)
        terms["inside"] = (values[..., 0] <= truth) & (truth <= values[..., -1])
        if self._is_log:
            values = (values - 1) * (self._mean / self._deviation)[:, None]
        error = values[..., self._middle] - truth
        terms |= {"squared": error**2, "absolute": jnp.abs(error)}
        return {name: (counts * term).sum(0) for name, term in terms.items()}

    def guesses(self, train: pa.Table) -> dict[str, Guess]:
        labels, weights = target_matrix(train, len(self._mean)).T, weights_of(train)
        known = [(it[np.isfinite(it)], weights[np.isfinite(it)]) for it in labels]
        # A sample may lack a target that few rows have.
        known = [it if it[1].sum() else ([m], [1]) for it, m in zip(known, self._mean, strict=True)]

        def quantiles(levels: Sequence[float]) -> np.ndarray:
            each = (np.quantile(it, levels, weights=w, method="inverted_cdf") for it, w in known)
            return np.array(list(each))

        def always(values: np.ndarray, only_for: str = "") -> Guess:
            outputs = (values.T - self._mean) / self._deviation
            if self._is_log:
                outputs = np.log(np.maximum(values.T / self._mean, 1e-12))
            flat = outputs.T.ravel().astype(np.float32)
            return Guess(lambda batch: jnp.tile(flat, (len(batch[MASK]), 1)), only_for)

        if self._loss == "quantile":
            return {"always the same quantiles": always(quantiles(self.preprocessing.levels))}
        means = np.array([[np.average(it, weights=w)] for it, w in known])
        return {
            "always the mean": always(means),
            "always the median": always(quantiles([0.5]), "mae"),
        }

    def summarize(self, totals: Mapping[str, np.ndarray]) -> Measures:
        """With several targets, each metric is the mean of theirs."""
        has_rows = totals["rows"] > 0
        means = {name: it / np.where(has_rows, totals["rows"], 1) for name, it in totals.items()}
        spread = means["truth_squared"] - means["truth"] ** 2
        varies = spread > 1e-6 * means["truth_squared"]
        each = {
            # With no spread it is 0, as scikit-learn has it.
            "r2": np.where(varies, 1 - means["squared"] / np.where(varies, spread, 1), 0),
            "rmse": self._deviation * means["squared"] ** 0.5,
            "mae": self._deviation * means["absolute"],
        }
        units = {"quantile": self._deviation, "gamma": 2, "poisson": 2 * self._mean}
        if self._loss in units:
            each[_OWN_METRICS[self._loss]] = units[self._loss] * means["loss"]
        if len(self._levels) > 1:
            each["coverage"] = means["inside"]
        return Measures(
            metrics={
                name: float(it[has_rows].mean()) for name, it in each.items() if any(has_rows)
            },
            by_label={
                target: {name: float(it[number]) for name, it in each.items()}
                for number, target in enumerate(self.preprocessing.targets)
                if has_rows[number]
            },
        )

    def predict(self, outputs: jax.Array, batch: Arrays) -> Arrays:
        return {"value": self._said(outputs)}

    def decode(self, rows: pa.Table, outputs: Arrays) -> pa.Table:
        given, scores = outputs["value"].astype(np.float64).T, pa.nulls(len(rows), pa.float32())
        mean, deviation = self._mean[:, None], self._deviation[:, None]
        values = mean * given if self._is_log else mean + deviation * given
        if self.preprocessing.is_published:  # as `transformers` scores a single logit
            scores = pa.array(np.exp(-np.logaddexp(0, -values[0, 0]))).cast(pa.float32())
        answers = {"prediction": self._by_target(values[self._middle]), "score": scores}
        if self._loss == "quantile":
            names = [f"{level:g}" for level in self.preprocessing.levels]
            answers["quantiles"] = pa.StructArray.from_arrays(
                [*map(self._by_target, values)], names
            )
        return results(rows, answers, self._by_target(target_matrix(rows, len(mean)).T))

    def _by_target(self, values: np.ndarray) -> pa.Array:
        arrays, names = (
            [pa.array(it, from_pandas=True) for it in values],
            self.preprocessing.targets,
        )
        return pa.StructArray.from_arrays(arrays, list(names)) if names else arrays[0]

    def _values(self, outputs: jax.Array) -> jax.Array:
        return outputs.astype(jnp.float32).reshape(len(outputs), -1, len(self._levels))

    def _said(self, outputs: jax.Array) -> jax.Array:
        """Quantiles must not cross, and an unusual row must get no absurd number from `exp`."""
        values = self._values(outputs)
        if not self._is_log:
            return values.sort(-1) if len(self._levels) > 1 else values
        most = np.log(2 * np.array(self.preprocessing.largest) / self._mean).astype(np.float32)
        return jnp.exp(values.clip(-MAX_LOG, most[:, None]))

    def _losses(self, values: jax.Array, batch: Arrays) -> jax.Array:
        if not self._is_log:
            errors = jnp.nan_to_num(batch[LABEL])[..., None] - values
            pinball = jnp.maximum(self._levels * errors, (self._levels - 1) * errors)
            return (errors**2 if self._loss == "squared" else pinball).mean(-1)
        logs, ratios = values[..., 0].clip(-MAX_LOG, MAX_LOG), batch[RATIO]
        if self._loss == "gamma":  # half the deviance of each
            return ratios * jnp.exp(-logs) + logs - jnp.log(jnp.maximum(ratios, 1e-30)) - 1
        return jnp.exp(logs) - ratios * logs + xlogy(ratios, ratios) - ratios

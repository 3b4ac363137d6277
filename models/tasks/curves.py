"""The areas under ROC and precision-recall curves, exactly, and the error of calibration."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tpuflow.models.contracts import Arrays, Curve, Measures

BINS, POINTS, DRAWN = 10, 100, 6


class Ranked:
    """The rows of one class, sorted once into buckets at and between its positive rows' scores."""

    def __init__(self, scores: np.ndarray, truths: np.ndarray) -> None:
        self._positives = np.flatnonzero(truths)
        levels = np.unique(scores[self._positives])
        below = np.searchsorted(levels, scores) + np.searchsorted(levels, scores, "right")
        self._levels, self._buckets = levels[::-1], (2 * len(levels) - below).astype(np.int32)

    def areas(self, weights: np.ndarray) -> dict[str, float]:
        """Nothing, unless there are rows both with and without the class."""
        hits, misses = self._counted(weights)
        if not (hits[-1] > 0 and misses[-1] > 0):
            return {}
        precision = hits / np.where(hits > 0, hits + misses, 1)
        return {
            "roc_auc": float(np.trapezoid(hits, misses) / hits[-1] / misses[-1]),
            "pr_auc": float(np.diff(hits, prepend=0) @ precision / hits[-1]),
        }

    def curve(self, weights: np.ndarray) -> Curve:
        hits, misses = self._counted(weights)
        recall, false_rate = hits / hits[-1], misses / misses[-1]
        at = np.unique(np.searchsorted(recall + false_rate, np.linspace(0, 2, POINTS)))
        thresholds = np.concatenate([[1], np.repeat(self._levels, 2), [0]])
        thresholds[1:-1:2] = np.nextafter(self._levels, 2)  # just above a positive row
        precision = np.where(hits + misses > 0, hits / np.maximum(hits + misses, 1e-300), 1)
        found = zip(Curve.model_fields, (thresholds, false_rate, recall, precision), strict=True)
        return Curve(**{name: tuple(values[at].round(6).tolist()) for name, values in found})

    def _counted(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights of true and of false positives so far, from the highest score down."""
        size, others = 2 * len(self._levels) + 1, weights.copy()
        others[self._positives] = 0
        hits = np.bincount(self._buckets[self._positives], weights[self._positives], size)
        misses = np.bincount(self._buckets, others, size)
        return np.append(0, hits.cumsum()), np.append(0, misses.cumsum())


def measures_of(
    ranked: Mapping[str, Ranked], judged: Sequence[str], weights: np.ndarray, draws: bool
) -> Measures:
    """The metrics are the means over those of `judged` that have any."""
    areas = {name: found for name, it in ranked.items() if (found := it.areas(weights))}
    judged = [name for name in judged if name in areas]
    metrics = {
        metric: float(np.mean([areas[name][metric] for name in judged]))
        for metric in (("roc_auc", "pr_auc") if judged else ())
    }
    worst = sorted(judged, key=lambda name: areas[name]["pr_auc"])[: DRAWN * draws]
    curves = {name: ranked[name].curve(weights) for name in worst}
    return Measures(metrics=metrics, by_label=areas, curves=curves)


def binned(probabilities: jax.Array, truths: jax.Array, weights: jax.Array) -> Arrays:
    """Return sums for each tenth of probability. Rows run along the first axis."""
    bins = jax.nn.one_hot(jnp.ceil(probabilities * BINS).clip(1, BINS).astype(int) - 1, BINS)
    terms = {"in bin": jnp.ones_like(probabilities), "said": probabilities, "came true": truths}
    by_row = {
        name: (term[..., None] * bins).reshape(len(bins), -1, BINS).sum(1)
        for name, term in terms.items()
    }
    return {name: (weights[:, None] * sums).sum(0) for name, sums in by_row.items()}


def calibration_error(totals: Mapping[str, np.ndarray]) -> float:
    return float(abs(totals["said"] - totals["came true"]).sum() / totals["in bin"].sum())


def reliability(totals: Mapping[str, np.ndarray]) -> tuple[tuple[float, float], ...]:
    bins = zip(totals["in bin"], totals["said"], totals["came true"], strict=True)
    return tuple((float(said / rows), float(true / rows)) for rows, said, true in bins if rows)


def decisions(totals: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For each class or tag, from the weights of its true, guessed and right rows."""
    true, guessed, right = totals["true"], totals["guessed"], totals["right"]
    parts = {"precision": guessed, "recall": true, "f1": (true + guessed) / 2}
    return {name: right / np.where(it > 0, it, 1) for name, it in parts.items()} | {"support": true}


def by_label(names: Sequence[str], each: Mapping[str, np.ndarray]) -> dict[str, dict[str, float]]:
    rows = zip(names, np.stack(list(each.values()), 1).tolist(), strict=False)
    return {name: dict(zip(each, values, strict=True)) for name, values in rows}

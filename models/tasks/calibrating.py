"""Fits probabilities and decisions on validation rows.

Those may be few. So each fit is drawn towards the model as it is, and thresholds go by the
fitted probabilities, which vary far less than a handful of labels do.
"""

from collections.abc import Callable

import numpy as np
from scipy import optimize, special

SCALE_DOUBT, SHIFT_DOUBT = 0.4, 0.4  # deviations of the priors, for the scale of its logarithm
MAX_VALUES = 2**20
LEAST_RECALL = 0.7  # of a rare class
POWERS = (0, 0.25, 0.5, 0.75, 1)


def temperature(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, shifts: bool
) -> tuple[float, np.ndarray]:
    """Return the one scale for all classes (Guo et al., 2017), and a shift for each."""
    every = slice(None, None, 1 + logits.size // MAX_VALUES)
    logits, labels, weights = logits[every], labels[every], _as_rows(weights[every])
    truths = labels[:, None] == np.arange(logits.shape[1])

    def loss(both: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = np.exp(both[0]) * logits
        logs = special.log_softmax(scaled + both[1:], 1)
        errors = np.exp(logs) - truths
        slopes = np.append(weights @ (errors * scaled).sum(1), shifts * weights @ errors)
        return -weights @ logs[truths], slopes

    both = _minimum(loss, np.array([SCALE_DOUBT, *[SHIFT_DOUBT] * logits.shape[1]]))
    return float(np.exp(both[0])), both[1:]


def platt(
    logits: np.ndarray, truths: np.ndarray, weights: np.ndarray, shifts: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return a scale and a shift for each column of log odds (Platt, 1999)."""
    every = slice(None, None, 1 + logits.size // MAX_VALUES)
    logits, truths, weights = logits[every], truths[every], _as_rows(weights[every])

    def loss(both: np.ndarray) -> tuple[float, np.ndarray]:
        logs, shift = np.split(both, 2)
        scaled = np.exp(logs) * logits
        errors = special.expit(scaled + shift) - truths
        losses = np.logaddexp(0, scaled + shift) - truths * (scaled + shift)
        slopes = np.append(weights @ (errors * scaled), shifts * weights @ errors)
        return (weights @ losses).sum(), slopes

    logs, shift = np.split(_minimum(loss, np.repeat([SCALE_DOUBT, SHIFT_DOUBT], len(truths.T))), 2)
    return np.exp(logs), shift


def best_threshold(probabilities: np.ndarray, weights: np.ndarray, least_recall: float) -> float:
    """Return the one with the highest expected F1, of those that are expected to find so many."""
    order = np.argsort(-probabilities, kind="stable")
    ordered, weights = probabilities[order], weights[order]
    hits = (weights * ordered).cumsum()
    f1 = hits / (weights.cumsum() + hits[-1] + 1e-300)
    last = np.where(hits >= least_recall * hits[-1], f1, 0).argmax()
    return float(np.clip(np.append(ordered, 0)[last : last + 2].mean(), 1e-6, 0.5))


def best_boosts(probabilities: np.ndarray, weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return the power of the classes' rarity that gives the highest expected macro F1."""
    rarity, true = (
        shares.max() / np.where(shares > 0, shares, shares.max()),
        weights @ probabilities,
    )

    def f1(boosts: np.ndarray) -> float:
        guesses = (probabilities * boosts).argmax(1)
        chances = probabilities[np.arange(len(guesses)), guesses]
        right, guessed = (
            np.bincount(guesses, it, len(true)) for it in (weights * chances, weights)
        )
        return np.mean(right / (true + guessed + 1e-300))

    return max((rarity**power for power in POWERS), key=f1)


def _as_rows(weights: np.ndarray) -> np.ndarray:
    """Scale weights to the number of equal rows that would say as much."""
    return weights * weights.sum() / max(weights @ weights, 1e-300)


def _minimum(
    loss: Callable[[np.ndarray], tuple[float, np.ndarray]], doubts: np.ndarray
) -> np.ndarray:
    def with_prior(values: np.ndarray) -> tuple[float, np.ndarray]:
        value, slopes = loss(values)
        return value + ((values / doubts) ** 2).sum() / 2, slopes + values / doubts**2

    start, bounds = np.zeros(len(doubts)), optimize.Bounds(-8, 8)
    return optimize.minimize(with_prior, start, jac=True, method="L-BFGS-B", bounds=bounds).x

"""The task `classify`: one class for each row."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from scipy.special import expit, softmax

from tpuflow.core.schema import LABEL, Preprocessing
from tpuflow.models.contracts import (
    LOT,
    MASK,
    Arrays,
    Calibration,
    Confusion,
    Measures,
    results,
    weights_of,
)
from tpuflow.models.tasks import calibrating, curves
from tpuflow.models.tasks.base import Compared, Guess, Ranker, Task
from tpuflow.models.tasks.classes import UNKNOWN, UNKNOWN_LOSS, Classes
from tpuflow.models.tasks.options import has_rare_class

MAX_CONFUSION_CLASSES = 100
_OF_POSITIVE = ("precision", "recall", "f1")


class Classify(Task):
    augments = has_row_outputs = True

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        names = preprocessing.classes
        self._classes, self.signature = Classes(names), self.inputs.signature(len(names))
        self._is_binary = len(names) == 2
        self._positive = int(preprocessing.positive not in names[:1])
        self._costs = np.array([preprocessing.class_weights.get(name, 1) for name in names], "f4")
        self.calibrates = bool(preprocessing.shares)  # which data of 0.1.0 lacks
        self.observed_values = (len(names) + 1) * self._classes.are_listed
        self.lacks = () if self._is_binary else _OF_POSITIVE
        self.lacks += () if self._classes.are_listed else ("roc_auc", "pr_auc")

    def encode(self, rows: pa.Table) -> Arrays:
        return self.inputs.encode(rows) | {LABEL: self._classes.indices(rows)}

    def for_training(self, batch: Arrays, key: jax.Array, augment: str = "auto") -> Arrays:
        if self.preprocessing.class_weights:
            batch = batch | {MASK: batch[MASK] * jnp.asarray(self._costs)[batch[LABEL]]}
        return super().for_training(batch, key, augment)

    def compared(self, outputs: jax.Array, batch: Arrays) -> Compared:
        weights = batch[MASK] * (batch[LABEL] != UNKNOWN)
        return Compared(outputs.astype(jnp.float32), jnp.maximum(batch[LABEL], 0), weights)

    def loss(self, outputs: jax.Array, batch: Arrays) -> tuple[jax.Array, jax.Array]:
        logits, labels, weights = self.compared(outputs, batch)
        truth = jax.nn.one_hot(labels, logits.shape[-1])
        return -(truth * jax.nn.log_softmax(logits)).sum(-1), weights

    def calibrate(self, outputs: np.ndarray, batch: Arrays) -> Calibration:
        """Class weights leave the probabilities, and go on in the decisions."""
        learnt, known = self.preprocessing, (batch[LABEL] != UNKNOWN) & (batch[MASK] > 0)
        known &= not self.custom.has("loss")  # which has said what the outputs are to be
        logits = outputs[known].astype(np.float64) - np.log(self._costs)
        labels, weights = batch[LABEL][known], batch[MASK][known].astype(np.float64)
        is_rare = has_rare_class(learnt.shares) or bool(learnt.metric)
        shift = np.zeros(len(self._costs))
        shifts = is_rare or bool(learnt.class_weights)
        if self._is_binary:
            odds = np.diff(logits)
            [scale], [shift[1]] = calibrating.platt(odds, labels[:, None], weights, shifts)
        else:
            scale, shift = calibrating.temperature(logits, labels, weights, shifts)
        boosts, logits = self._costs.astype(np.float64), scale * logits + shift
        seeks_rare = is_rare and learnt.metric not in ("", "accuracy") and not learnt.class_weights
        if self._is_binary:
            threshold = self._threshold(logits, weights, seeks_rare)
            boosts = np.where(np.arange(2) == self._positive, 1 - threshold, threshold)
        elif seeks_rare and len(logits):
            shares = np.array([learnt.shares[name] for name in learnt.classes])
            boosts = calibrating.best_boosts(softmax(logits, 1), weights, shares)
        return Calibration(
            scale=(float(scale),),
            shift=tuple((shift - scale * np.log(self._costs)).tolist()),
            boosts=tuple(boosts.tolist()),
            threshold=threshold if self._is_binary else 0.5,
        )

    def _threshold(self, logits: np.ndarray, weights: np.ndarray, seeks_rare: bool) -> float:
        learnt = self.preprocessing
        if learnt.threshold or not seeks_rare:
            return learnt.threshold or float(self._costs[1 - self._positive] / self._costs.sum())
        rare = int(np.argmin([learnt.shares[name] for name in learnt.classes]))
        threshold = learnt.shares[learnt.classes[rare]] or 0.5
        if len(logits):
            least = 0 if learnt.metric in ("f1", "macro_f1") else calibrating.LEAST_RECALL
            chances = expit(logits[:, rare] - logits[:, 1 - rare])
            threshold = calibrating.best_threshold(chances, weights, least)
        return threshold if rare == self._positive else 1 - threshold

    def tally(self, outputs: jax.Array, batch: Arrays) -> Arrays:
        logits, count = self._logits(outputs), self.signature.outputs
        chances, real, truth = jax.nn.softmax(logits), batch[MASK], batch[LABEL]
        guess = self._decided(chances)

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
        if self._is_binary:
            return counts | curves.binned(chances[:, self._positive], truth == self._positive, real)
        return counts | curves.binned(chances.max(-1), truth == chances.argmax(-1), real)

    def observe(self, outputs: jax.Array, batch: Arrays) -> Arrays:
        return {"scores": jax.nn.softmax(self._logits(outputs)), LABEL: batch[LABEL]}

    def ranker(self, observed: Arrays) -> Ranker:
        names = self.preprocessing.classes
        ranked = {
            name: curves.Ranked(observed["scores"][:, number], observed[LABEL] == number)
            for number, name in enumerate(names)
        }
        judged = [names[self._positive]] if self._is_binary else names
        return functools.partial(curves.measures_of, ranked, judged)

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
        each, seen = curves.decisions(totals), totals["true"] + totals["guessed"] > 0
        metrics = {
            "accuracy": totals["right"].sum() / totals["rows"],
            "macro_f1": each["f1"][seen].mean(),
            "loss": totals["loss"] / totals["rows"],
            "calibration_error": curves.calibration_error(totals),
            **{name: each[name][self._positive] for name in _OF_POSITIVE if self._is_binary},
        }
        confusion = None
        if "confusion" in totals:
            counts = totals["confusion"].astype(int).tolist()
            confusion = Confusion(classes=self.preprocessing.classes, counts=counts)
        return Measures(
            metrics={name: float(value) for name, value in metrics.items()},
            confusion=confusion,
            by_label=curves.by_label(self.preprocessing.classes, each)
            if self._classes.are_listed
            else {},
            reliability=curves.reliability(totals),
        )

    def predict(self, outputs: jax.Array, batch: Arrays) -> Arrays:
        chances = jax.nn.softmax(self._logits(outputs))
        index = self._decided(chances)
        score = (chances * jax.nn.one_hot(index, chances.shape[-1])).sum(-1)
        return {"index": index, "score": score} | self._classes.to_list(chances)

    def decode(self, rows: pa.Table, outputs: Arrays) -> pa.Table:
        answers = {
            "prediction": self._classes.names.take(outputs["index"]),
            "score": pa.array(outputs["score"], pa.float32()),
            "scores": self._classes.scores(outputs),
        }
        return results(rows, answers, self._classes.spelled(rows[LABEL]))

    def _logits(self, outputs: jax.Array) -> jax.Array:
        return outputs.astype(jnp.float32) * self.calibration["scale"] + self.calibration["shift"]

    def _decided(self, chances: jax.Array) -> jax.Array:
        return (chances * self.calibration["boosts"]).argmax(-1)

"""The task `tag`: any number of labels for each row.

The model gives each tag's log odds, less those that the tag has in all of the train split.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import expit, logit

from tpuflow.core.columns import tag_lists
from tpuflow.core.schema import LABEL, Preprocessing
from tpuflow.models.contracts import MASK, Arrays, Calibration, Measures, results
from tpuflow.models.tasks import calibrating, curves
from tpuflow.models.tasks.base import Compared, Guess, Ranker, Task, share
from tpuflow.models.tasks.classes import UNKNOWN, UNKNOWN_LOSS, Classes

_STRANGE, _SURE = "strange tags", 1e-5  # those that the model lacks; the least share of a tag


class Tag(Task):
    augments = has_row_outputs = True

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        names = preprocessing.classes
        self._tags, self.signature = Classes(names), self.inputs.signature(len(names))
        shares = np.array([preprocessing.shares[name] for name in names])
        self._usual = logit(shares.clip(_SURE, 1 - _SURE)).astype(np.float32)
        self.calibrates = self._tags.are_listed
        self.observed_values = (len(names) + 1) * self._tags.are_listed
        self.lacks = () if self._tags.are_listed else ("roc_auc", "pr_auc")

    def encode(self, rows: pa.Table) -> Arrays:
        """Eight tags to a byte, for a worker holds a hundred blocks."""
        lists = tag_lists(rows[LABEL])
        numbers = self._tags.numbers(lists.flatten()).fill_null(UNKNOWN).to_numpy()
        owners, known = pc.list_parent_indices(lists).to_numpy(), numbers != UNKNOWN
        truths = np.zeros((len(rows), self.signature.outputs), bool)
        truths[owners[known], numbers[known]] = True
        strange = np.bincount(owners[~known], minlength=len(rows)).astype(np.float32)
        return self.inputs.encode(rows) | {LABEL: np.packbits(truths, 1), _STRANGE: strange}

    def checked(self, outputs: Any, batch: Arrays) -> Any:
        return super().checked(outputs, batch).astype(jnp.float32) + self._usual

    def compared(self, outputs: jax.Array, batch: Arrays) -> Compared:
        truths = jnp.unpackbits(batch[LABEL], 1, self.signature.outputs)
        return Compared(outputs, truths.astype(jnp.float32), batch[MASK])

    def loss(self, outputs: jax.Array, batch: Arrays) -> tuple[jax.Array, jax.Array]:
        logits, truths, weights = self.compared(outputs, batch)
        return optax.sigmoid_binary_cross_entropy(logits, truths).mean(-1), weights

    def calibrate(self, outputs: np.ndarray, batch: Arrays) -> Calibration:
        known = (batch[MASK] > 0) & (not self.custom.has("loss"))
        logits, weights = outputs[known].astype(np.float64), batch[MASK][known].astype(np.float64)
        truths = np.unpackbits(batch[LABEL][known], 1, self.signature.outputs)
        scale, shift = calibrating.platt(logits, truths, weights)
        threshold = self.preprocessing.threshold
        if not threshold and len(logits) and self.preprocessing.metric != "accuracy":
            every = slice(None, None, 1 + logits.size // calibrating.MAX_VALUES)
            chances = expit(scale * logits[every] + shift).ravel()
            threshold = calibrating.best_threshold(chances, weights[every].repeat(len(scale)), 0)
        return Calibration(
            scale=tuple(scale.tolist()), shift=tuple(shift.tolist()), threshold=threshold or 0.5
        )

    def tally(self, outputs: jax.Array, batch: Arrays) -> Arrays:
        logits, truths, weights = self.compared(self._logits(outputs), batch)
        chances, strange = jax.nn.sigmoid(logits), batch[_STRANGE]
        guesses = chances >= self.calibration["threshold"]
        by_row = {
            "rows": 1,
            "loss": self.loss(logits, batch)[0] + UNKNOWN_LOSS * strange / len(self._usual),
            "whole": (guesses == truths).all(-1) & (strange == 0),
            "strange": strange,
        }
        by_tag = {"true": truths, "guessed": guesses, "right": guesses * truths}
        return (
            {name: (weights * it).sum() for name, it in by_row.items()}
            | {name: (weights[:, None] * it).sum(0) for name, it in by_tag.items()}
            | curves.binned(chances, truths, weights)
        )

    def observe(self, outputs: jax.Array, batch: Arrays) -> Arrays:
        return {"scores": jax.nn.sigmoid(self._logits(outputs)), LABEL: batch[LABEL]}

    def ranker(self, observed: Arrays) -> Ranker:
        names = self.preprocessing.classes
        each = zip(names, observed["scores"].T, np.unpackbits(observed[LABEL], 1).T, strict=False)
        ranked = {name: curves.Ranked(scores, truths) for name, scores, truths in each}
        return functools.partial(curves.measures_of, ranked, names)

    def guesses(self, train: pa.Table) -> dict[str, Guess]:
        def usual(batch: Arrays) -> jax.Array:
            return jnp.broadcast_to(self._usual, (len(batch[MASK]), len(self._usual)))

        return {"each tag's share of the rows": Guess(usual)}

    def summarize(self, totals: Mapping[str, np.ndarray]) -> Measures:
        each, seen = curves.decisions(totals), totals["true"] + totals["guessed"] > 0
        right, guessed = totals["right"].sum(), totals["guessed"].sum()
        true = totals["true"].sum() + totals["strange"]
        return Measures(
            metrics={
                "micro_f1": share(2 * right, true + guessed),
                "macro_f1": share(each["f1"].sum(), seen.sum()),
                "precision": share(right, guessed),
                "recall": share(right, true),
                "accuracy": share(totals["whole"], totals["rows"]),
                "loss": share(totals["loss"], totals["rows"]),
                "calibration_error": curves.calibration_error(totals),
            },
            by_label=curves.by_label(self.preprocessing.classes, each) if self.calibrates else {},
            reliability=curves.reliability(totals),
        )

    def predict(self, outputs: jax.Array, batch: Arrays) -> Arrays:
        chances = jax.nn.sigmoid(self._logits(outputs))
        return {"has": chances >= self.calibration["threshold"]} | self._tags.to_list(chances)

    def decode(self, rows: pa.Table, outputs: Arrays) -> pa.Table:
        ends = np.append(0, outputs["has"].sum(1).cumsum()).astype(np.int32)
        answers = {
            "prediction": pa.ListArray.from_arrays(
                ends, self._tags.names.take(np.nonzero(outputs["has"])[1])
            ),
            "score": pa.nulls(len(rows), pa.float32()),
            "scores": self._tags.scores(outputs),
        }
        lists = tag_lists(rows[LABEL])
        spelled = self._tags.spelled(lists.values)
        labels = pa.ListArray.from_arrays(lists.offsets, spelled, mask=lists.is_null())
        return results(rows, answers, labels)

    def _logits(self, outputs: jax.Array) -> jax.Array:
        return outputs * self.calibration["scale"] + self.calibration["shift"]

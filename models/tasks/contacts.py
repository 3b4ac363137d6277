"""The task `contacts`: which residues of a protein chain lie close together. It is no folding."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa

from tpuflow.core.schema import PLACES, TEXT, Preprocessing, input_column
from tpuflow.models.contracts import MASK, Arrays, Measures, Signature, results
from tpuflow.models.tasks.base import Compared, Task
from tpuflow.models.tasks.inputs import of_tokens

# As CASP has them: between beta carbons, of residues that are not neighbours in the chain.
ANGSTROMS, MIN_SEPARATION = 8, 6


class Contacts(Task):
    """The first and the last token of a row are no residues."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        self.signature = Signature(preprocessing.row.inputs, 1, per="pair")

    def model_inputs(self, batch: Arrays) -> Arrays:
        return of_tokens(*batch[input_column(TEXT)].swapaxes(0, 1))

    def checked(self, outputs: Any, batch: Arrays) -> jax.Array:
        needed = len(batch[MASK]), self.signature.length, self.signature.length
        if getattr(outputs, "shape", None) != needed:
            raise self.misfit(outputs, needed, "Return a logit for each pair of tokens.")
        return outputs

    def compared(self, outputs: jax.Array, batch: Arrays) -> Compared:
        touches, counts, _ = _truth(batch)
        return Compared(outputs, touches, counts * batch[MASK][:, None, None])

    def loss(self, outputs: jax.Array, batch: Arrays) -> tuple[jax.Array, jax.Array]:
        logits, touches, weights = self.compared(outputs, batch)
        return optax.sigmoid_binary_cross_entropy(logits, touches), weights

    def tally(self, outputs: jax.Array, batch: Arrays) -> Arrays:
        """Precision is that of a chain's L likeliest pairs, where L residues have a known place."""
        logits, (touches, counts, residues) = outputs, _truth(batch)
        rows, length = logits.shape[:2]
        candidates = jnp.where(counts, logits, -jnp.inf).reshape(rows, -1)
        # XLA splits a sort by row, but for `top_k` it gathers the whole batch on each device.
        best = jnp.argsort(-candidates)[:, :length]
        highest = jnp.take_along_axis(candidates, best, 1)
        taken = (jnp.arange(length) < residues[:, None]) & jnp.isfinite(highest)
        right = jnp.take_along_axis(touches.reshape(rows, -1), best, 1) & taken
        loss, pairs = _cross_entropy(logits, touches, counts)
        precision = right.sum(1) / jnp.maximum(taken.sum(1), 1)
        each = {"loss": loss, "pairs": pairs, "precision": precision, "chains": taken.any(1)}
        return {name: (values * batch[MASK]).sum() for name, values in each.items()}

    def summarize(self, totals: Mapping[str, np.ndarray]) -> Measures:
        over = {"precision": "chains", "loss": "pairs"}
        return Measures(metrics={n: float(totals[n] / max(1, totals[o])) for n, o in over.items()})

    def predict(self, outputs: jax.Array, batch: Arrays) -> Arrays:
        probabilities = jax.nn.sigmoid(outputs)
        return {"probabilities": probabilities, "tokens": batch[input_column(TEXT)][:, 1].sum(1)}

    def decode(self, rows: pa.Table, outputs: Arrays) -> pa.Table:
        maps, scores = [], []
        for probabilities, tokens in zip(outputs["probabilities"], outputs["tokens"], strict=True):
            count = max(0, tokens - 2)
            matrix, far = (
                probabilities[1 : count + 1, 1 : count + 1],
                np.triu_indices(count, MIN_SEPARATION),
            )
            scores.append(np.sort(matrix[far])[-count:].mean() if len(far[0]) else None)
            is_far = np.abs(np.subtract.outer(*[np.arange(count)] * 2)) >= MIN_SEPARATION
            maps.append(list(np.where(is_far, matrix, np.float32("nan"))))
        answers = {"prediction": pa.array(maps, pa.list_(pa.list_(pa.float32())))}
        return results(rows, answers | {"score": pa.array(scores, pa.float32())})


def _truth(batch: Arrays) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return which pairs touch, which count, and how many residues have a place."""
    places = batch[input_column(PLACES)]
    is_known, order = (
        jnp.isfinite(places[..., 0]),
        jnp.arange(places.shape[1]),
    )
    touches = ((places[:, :, None] - places[:, None]) ** 2).sum(-1) < ANGSTROMS**2
    counts = is_known[:, :, None] & is_known[:, None] & (order - order[:, None] >= MIN_SEPARATION)
    return touches, counts, is_known.sum(1)


def _cross_entropy(logits: jax.Array, touches: jax.Array, counts: jax.Array) -> tuple[Any, Any]:
    losses = optax.sigmoid_binary_cross_entropy(logits, touches)
    return (losses * counts).sum((1, 2)), counts.sum((1, 2), dtype=jnp.float32)

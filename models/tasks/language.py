"""The task `language`: the next token, in rows that pack several documents."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from tpuflow.core.schema import (
    ERROR,
    ID,
    LABEL,
    NO_TARGET,
    TARGET,
    TEXT,
    Preprocessing,
    input_column,
)
from tpuflow.models.contracts import GIVES_NAN, MASK, SALT, Arrays, Measures, Signature
from tpuflow.models.layers.logits import DenseLogits, Logits
from tpuflow.models.tasks.base import Compared, Task
from tpuflow.models.tasks.inputs import of_tokens

MAX_LOSS = 700  # e to the power of more is no float
_RESULTS = pa.schema(
    {ID: pa.string(), "prediction": pa.float32(), "score": pa.float32(), "tokens": pa.int32()}
    | {LABEL: pa.string(), ERROR: pa.string()}
)


class Targets(NamedTuple):
    """Of the places in each row whose tokens are to be told."""

    tokens: jax.Array
    is_learnt: jax.Array
    segments: jax.Array
    places: jax.Array | None = None  # if they are not all
    weights: jax.Array | float = 1  # in training's loss


class Language(Task):
    """Other tasks that tell tokens differ from it in `model_inputs` and `targets`."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        columns = preprocessing.row.inputs
        self.signature = Signature(columns, columns[TEXT].vocabulary, per="token")

    def model_inputs(self, batch: Arrays) -> Arrays:
        planes = batch[input_column(TEXT)]
        return of_tokens(planes[:, 0], planes[:, -1])

    def targets(self, batch: Arrays) -> Targets:
        _, tokens, *bits, segments = batch[input_column(TEXT)].swapaxes(0, 1)
        is_learnt = tokens != NO_TARGET
        weights = jnp.where(is_learnt, bits[0].view(jnp.float32), 0) if bits else 1
        return Targets(tokens, is_learnt, segments, weights=weights)

    def checked(self, outputs: Any, batch: Arrays) -> Logits | DenseLogits:
        length = self.row.inputs.get(TARGET, self.row.inputs[TEXT]).shape[-1]
        needed = len(batch[MASK]), length, self.signature.outputs
        logits: Any = outputs
        shape: tuple[int, ...] = ()
        if isinstance(outputs, Logits):
            shape = *outputs.hidden.shape[:-1], len(outputs.table)
        elif isinstance(outputs, jax.Array):
            logits, shape = DenseLogits(outputs), outputs.shape
        if shape[:-1] != needed[:2] or shape[-1] < needed[2]:
            fix = "Give its constructor a parameter `vocabulary`, and return logits for each token."
            raise self.misfit(outputs, needed, fix)
        places = self.targets(batch).places
        return logits if places is None else logits.at(places)

    def compared(self, outputs: Any, batch: Arrays) -> Compared:
        targets = self.targets(batch)
        weights = _learnt(targets, batch).astype(jnp.float32) * targets.weights
        return Compared(outputs.whole(), jnp.maximum(targets.tokens, 0), weights)

    def tokens(self, batch: Arrays) -> Any:
        counts = [(batch[input_column(name)][:, -1] > 0).sum() for name in self.row.inputs]
        return sum(counts[1:], counts[0])

    def loss(self, outputs: Any, batch: Arrays) -> tuple[jax.Array, jax.Array]:
        learnt = _learnt(targets := self.targets(batch), batch)
        weights = learnt.astype(jnp.float32) * targets.weights
        if SALT in batch:  # which it is in training
            return jnp.where(learnt, outputs.losses(targets.tokens, weights), 0), weights
        return jnp.where(learnt, -outputs.log_probabilities(targets.tokens), 0), weights

    def tally(self, outputs: Any, batch: Arrays) -> Arrays:
        found = self.predict(outputs, batch)
        return {name: found[name].sum() for name in ("losses", "right", "learnt")}

    def summarize(self, totals: Mapping[str, np.ndarray]) -> Measures:
        count = max(1, float(totals["learnt"]))
        loss, accuracy = (float(totals[name]) / count for name in ("losses", "right"))
        perplexity = math.exp(min(loss, MAX_LOSS))
        return Measures(metrics={"loss": loss, "perplexity": perplexity, "accuracy": accuracy})

    def predict(self, outputs: Any, batch: Arrays) -> Arrays:
        targets = self.targets(batch)
        (log_probabilities, is_first), learnt = (
            outputs.score(targets.tokens),
            _learnt(targets, batch),
        )
        return {
            "losses": jnp.where(learnt, -log_probabilities, 0),
            "right": is_first & learnt,
            "learnt": learnt,
            "segments": targets.segments,
        }

    def decode(self, rows: pa.Table, outputs: Arrays) -> pa.Table:
        """A result for each document. The id of a packed row lists those of its documents."""
        results: list[dict[str, Any]] = []
        for row, found in enumerate(rows.select([ID, ERROR]).to_pylist()):
            if found[ERROR]:
                results.append(found)
                continue
            names, segments = json.loads(found[ID]), outputs["segments"][row]
            sums = np.bincount(segments, outputs["losses"][row], len(names) + 1)
            counts = np.bincount(segments[outputs["learnt"][row]], minlength=len(sums))
            for name, total, tokens in zip(names, sums[1:], counts[1:], strict=True):
                results.append({ID: name, "tokens": tokens})
                if math.isnan(total):
                    results[-1][ERROR] = GIVES_NAN
                elif tokens:  # none of a short text may have been masked
                    results[-1] |= {
                        "prediction": total / tokens,
                        "score": math.exp(-total / tokens),
                    }
        return pa.Table.from_pylist(results, _RESULTS)


def _learnt(targets: Targets, batch: Arrays) -> jax.Array:
    counts = batch[MASK] > 0  # for each row, or for each of its documents
    is_whole = counts.ndim == 1
    counts = counts[:, None] if is_whole else jnp.take_along_axis(counts, targets.segments, 1)
    return targets.is_learnt & counts

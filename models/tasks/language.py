"""The task `language`: the next token, in rows that pack several documents."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from tpuflow.core.schema import ERROR, ID, LABEL, NO_TARGET, TEXT, Preprocessing, input_column
from tpuflow.models.contracts import MASK, Arrays, Forward, Measures, Signature, Task
from tpuflow.models.tasks.inputs import Inputs

MAX_LOSS = 700  # e to the power of more is no float
_RESULTS = pa.schema(
    {ID: pa.string(), "prediction": pa.float32(), "score": pa.float32(), "tokens": pa.int32()}
    | {LABEL: pa.string(), ERROR: pa.string()}
)


class Scores(NamedTuple):
    """Of the places in each row whose tokens are to be told."""

    log_probabilities: jax.Array
    is_first: jax.Array  # whether the right token was the model's first choice
    is_learnt: jax.Array
    segments: jax.Array


class Language(Task):
    """Other tasks that tell tokens differ from it in `scores`."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        self._inputs, columns = Inputs(preprocessing), preprocessing.row.inputs
        self.signature = Signature(columns, columns[TEXT].vocabulary, per="token")

    def encode(self, rows: pa.Table) -> Arrays:
        return self._inputs.encode(rows)

    def model_inputs(self, batch: Arrays) -> Arrays:
        planes = batch[input_column(TEXT)]
        return {"tokens": planes[:, 0], "segments": planes[:, -1]}

    def scores(self, forward: Forward, batch: Arrays) -> Scores:
        inputs, targets = self.model_inputs(batch), batch[input_column(TEXT)][:, 1]
        probabilities, is_first = forward(inputs).score(targets)
        return Scores(probabilities, is_first, targets != NO_TARGET, inputs["segments"])

    def tokens(self, batch: Arrays) -> Any:
        counts = [(batch[input_column(name)][:, -1] > 0).sum() for name in self.row.inputs]
        return sum(counts[1:], counts[0])

    def loss(self, forward: Forward, batch: Arrays) -> tuple[Any, Any]:
        found = self.predict(forward, batch)
        return found["losses"].sum(), found["learnt"].sum(dtype=jnp.float32)

    def tally(self, forward: Forward, batch: Arrays) -> Arrays:
        found = self.predict(forward, batch)
        return {name: found[name].sum() for name in ("losses", "right", "learnt")}

    def summarize(self, totals: Mapping[str, np.ndarray]) -> Measures:
        count = max(1, float(totals["learnt"]))
        loss, accuracy = (float(totals[name]) / count for name in ("losses", "right"))
        perplexity = math.exp(min(loss, MAX_LOSS))
        return Measures(metrics={"loss": loss, "perplexity": perplexity, "accuracy": accuracy})

    def predict(self, forward: Forward, batch: Arrays) -> Arrays:
        scores = self.scores(forward, batch)
        counts = batch[MASK] > 0  # for each row, or for each of its documents
        is_whole = counts.ndim == 1
        counts = counts[:, None] if is_whole else jnp.take_along_axis(counts, scores.segments, 1)
        learnt = scores.is_learnt & counts
        return {
            "losses": jnp.where(learnt, -scores.log_probabilities, 0),
            "right": scores.is_first & learnt,
            "learnt": learnt,
            "segments": scores.segments,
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
                if tokens:  # none of a short text may have been masked
                    results[-1] |= {
                        "prediction": total / tokens,
                        "score": math.exp(-total / tokens),
                    }
        return pa.Table.from_pylist(results, _RESULTS)

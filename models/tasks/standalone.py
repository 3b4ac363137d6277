"""The rows and predictions of a custom task that extends no other. It may have no labels."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from tpuflow.core.errors import InputError
from tpuflow.core.schema import ERROR, ID, LABEL, Preprocessing
from tpuflow.models.calling import Bound
from tpuflow.models.contracts import MASK, Arrays, Measures, results
from tpuflow.models.tasks.base import Compared, Outputs, Task
from tpuflow.models.tasks.classes import UNKNOWN, Classes


class Standalone(Task):
    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        self._classes = Classes(preprocessing.classes) if preprocessing.classes else None
        self.signature = self.inputs.signature(max(1, len(preprocessing.classes)))

    def extend(self, reference: str) -> None:
        super().extend(reference)
        needs = self.custom.couples_rows or self._classes or LABEL in self.row.inputs
        if needs and not self.custom.has("predict"):
            raise InputError(
                f"task: the loss of {reference} needs labels or other rows, so it is no "
                "prediction. Add predict(self, models, batch, keys)."
            )

    def encode(self, rows: pa.Table) -> Arrays:
        labels = {LABEL: self._classes.indices(rows)} if self._classes else {}
        return self.inputs.encode(rows) | labels

    def model_inputs(self, batch: Arrays) -> Arrays:
        return self.inputs.named(batch) | ({LABEL: batch[LABEL]} if self._classes else {})

    def outputs(self, model: Bound, batch: Arrays) -> Outputs:
        return Outputs(self._forward(model, batch))

    def compared(self, outputs: Any, batch: Arrays) -> Compared:
        weights = batch[MASK] * (batch[LABEL] != UNKNOWN) if self._classes else batch[MASK]
        return Compared(outputs, self.model_inputs(batch).get(LABEL), weights)

    def loss(self, outputs: Any, batch: Arrays) -> tuple[jax.Array, jax.Array]:
        outputs, labels, weights = self.compared(outputs, batch)
        return self.custom.values("loss", outputs, labels, weights.shape), weights

    def tally(self, outputs: Any, batch: Arrays) -> Arrays:
        return {}

    def summarize(self, totals: Mapping[str, np.ndarray]) -> Measures:
        return Measures(metrics={})

    def answers(self, model: Bound, batch: Arrays) -> Arrays:
        if not self.custom.has("predict"):
            return super().answers(model, batch)
        found = self.custom.run("predict", model, self.model_inputs(batch), batch)
        found = dict(found) if isinstance(found, Mapping) else {"prediction": found}
        rows, taken = len(batch[MASK]), {ID, LABEL, ERROR} & found.keys()
        is_by_row = all(getattr(it, "shape", ())[:1] == (rows,) for it in found.values())
        if "prediction" not in found or taken or not is_by_row:
            raise InputError(
                f"task: {self.custom.reference}.predict should return an array with one entry for "
                "each row, or a dict of such arrays with a `prediction`, and no id, label or error."
            )
        return found

    def predict(self, outputs: Any, batch: Arrays) -> Arrays:
        return {"prediction": self.loss(outputs, batch)[0]}

    def decode(self, rows: pa.Table, outputs: Arrays) -> pa.Table:
        first = {"prediction": None, "score": pa.nulls(len(rows), pa.float32())}
        return results(rows, first | {name: _nested(array) for name, array in outputs.items()})


def _nested(array: np.ndarray) -> pa.Array:
    is_short = array.dtype.kind not in "biu" and array.dtype.itemsize < 4  # which Parquet lacks
    values = pa.array((array.astype(np.float32) if is_short else array).ravel())
    for size in reversed(array.shape[1:]):
        values = pa.ListArray.from_arrays(
            np.arange(0, len(values) + 1, size, dtype=np.int32), values
        )
    return values

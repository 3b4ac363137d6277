"""The names of classes and tags, in the labels that are read and the scores that are written."""

import collections
import functools

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core.schema import LABEL
from tpuflow.core.spellings import plain_label
from tpuflow.models.contracts import MAX_LISTED, Arrays

UNKNOWN = -1  # a class that the model never saw: no prediction can match it
UNKNOWN_LOSS = 36.0  # for such a row: as scikit-learn charges for a probability of zero
LIKELIEST = 100  # that are given, of too many


class Classes:
    """Numbers labels, also where their file spells them otherwise."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = pa.array(names, pa.string())
        self.are_listed = len(names) <= MAX_LISTED

    def indices(self, rows: pa.Table) -> np.ndarray:
        return self.numbers(rows[LABEL]).fill_null(UNKNOWN).to_numpy().astype(np.int32)

    def numbers(self, labels: pa.Array) -> pa.Array:
        if (numbers := pc.index_in(labels, self.names)).null_count == labels.null_count:
            return numbers
        distinct = pc.unique(labels).drop_null()
        found = [self._by_spelling.get(plain_label(name)) for name in distinct.to_pylist()]
        return pc.coalesce(numbers, pa.array(found, pa.int32()).take(pc.index_in(labels, distinct)))

    def spelled(self, labels: pa.Array) -> pa.Array:
        return pc.coalesce(self.names.take(self.numbers(labels)), labels)

    def to_list(self, probabilities: jax.Array) -> Arrays:
        """On the device."""
        if self.are_listed:
            return {"scores": probabilities}
        return dict(zip(("scores", "of"), jax.lax.top_k(probabilities, LIKELIEST), strict=True))

    def scores(self, outputs: Arrays) -> pa.Array:
        scores = outputs["scores"]
        if self.are_listed:
            return pa.StructArray.from_arrays(list(scores.T.copy()), self._fields)
        ends = np.arange(len(scores) + 1, dtype=np.int32) * LIKELIEST
        return pa.MapArray.from_arrays(ends, self.names.take(outputs["of"].ravel()), scores.ravel())

    @functools.cached_property
    def _fields(self) -> list[str]:
        """A published model may have two classes of one name, as ImageNet has two cranes."""
        met, fields = collections.Counter[str](), []
        for name in self.names.to_pylist():
            met[name] += 1
            fields.append(name if met[name] == 1 else f"{name} ({met[name]})")
        return fields

    @functools.cached_property
    def _by_spelling(self) -> dict[str, int | None]:
        numbers: dict[str, int | None] = {}
        for number, name in enumerate(map(plain_label, self.names.to_pylist())):
            numbers[name] = None if name in numbers else number
        return numbers

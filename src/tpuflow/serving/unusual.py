"""Counts a table's values that are unlike any in training, as those in another unit would be."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tpuflow.core import columns
from tpuflow.core.schema import CATEGORIES, ERROR, NUMBERS, Preprocessing, source_of


class Unusual:
    def __init__(self, learnt: Preprocessing) -> None:
        inputs = {} if learnt.id_counts else learnt.row.inputs  # a recommender reads other rows
        self._numbers = inputs.get(NUMBERS) if learnt.quantiles else None
        ends = np.array([(it[0], it[-1]) for it in learnt.quantiles]).reshape(-1, 2)
        self._middle, self._reach = ends.mean(1), 1.5 * np.ptp(ends, axis=1)
        self._categories = inputs[CATEGORIES].names if CATEGORIES in inputs else ()
        self._known = [{None, *it} for it in learnt.vocabularies]

    def counts(self, rows: pa.Table) -> Iterator[tuple[str, int]]:
        """Dates are left out, since new ones are usual."""
        rows = rows.filter(rows[ERROR].is_null())
        found = dict[str, int]()
        if numbers := self._numbers:
            are_far = abs(columns.to_numpy(rows, NUMBERS, numbers) - self._middle) > self._reach
            found |= zip(numbers.names, are_far.sum(0).tolist(), strict=True)
        if self._categories:
            each = self._categories, self._known, columns.categories(rows, CATEGORIES)
            for name, known, values in zip(*each, strict=True):
                found[name] = sum(it not in known for it in values.to_pylist())
        return ((name, count) for name, count in found.items() if count and source_of(name) == name)

"""The features of a recommender's users and items, by which it ranks those it has not met."""

from typing import Any

import numpy as np

from tpuflow.core.schema import IDS, NUMBERS, Preprocessing, input_column
from tpuflow.models.contracts import Arrays
from tpuflow.models.tasks.id_index import IdIndex
from tpuflow.models.tasks.inputs import Inputs


class Side:
    """Of the user or of the item."""

    def __init__(self, side: int, learnt: Preprocessing, inputs: Inputs) -> None:
        row, self._side, self._inputs = learnt.row, side, inputs
        names = (row.user_features, row.item_features)[side] * learnt.uses_features
        numbers = row.inputs[NUMBERS].names if NUMBERS in row.inputs else ()
        # Their places among the columns of ids, and of numbers.
        self.categories = {name: n for n, name in enumerate(row.inputs[IDS].names) if name in names}
        self.numbers = {name: n for n, name in enumerate(numbers) if name in names}
        self.sizes = (
            tuple(learnt.id_counts[n] for n in self.categories.values()),
            len(self.numbers) * inputs.features // max(1, len(numbers)),
        )

    def __bool__(self) -> bool:
        return bool(self.categories or self.numbers)

    def of_rows(self, batch: Arrays) -> Arrays:
        found = {"categories": batch[IDS][:, list(self.categories.values())]}
        if self.numbers:
            found["numbers"] = batch[input_column(NUMBERS)][:, list(self.numbers.values())]
        return found

    def stored(self, index: IdIndex | None, rows: Any, size: int) -> Arrays:
        """Those that the data had for such rows of the table or the catalogue, padded to `size`."""
        found = {}
        for key, names, kind in (
            ("categories", self.categories, "i4"),
            ("numbers", self.numbers, "f4"),
        ):
            if names:
                found[key] = np.zeros((size, len(names)), kind)
            for place, name in enumerate(names if index else ()):
                values = index.features(self._side, name)[rows]  # type: ignore[union-attr]
                found[key][: len(values), place] = values
        return found

    def vectors(self, model: Any, features: Arrays) -> Any:
        numbers = None
        if self.numbers:
            numbers = self._inputs.binned(features["numbers"], list(self.numbers.values()))
            numbers = numbers.reshape(len(numbers), -1)
        return model.described(self._side, features.get("categories"), numbers)

"""Finds which columns of a table a model relies on, by shuffling each (Breiman, 2001)."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from tpuflow.core import columns
from tpuflow.core.mixing import permutation
from tpuflow.core.schema import CATEGORIES, NUMBERS, Schema, input_column, source_of
from tpuflow.data.blocks import Blocks, Sample

MAX_ROWS, LEAST_ROWS, MAX_CELLS = 2**13, 2**10, 2**19
REPEATS = 8


class _Held(Blocks):
    def __init__(self, table: pa.Table) -> None:
        self._table, self.rows = table, len(table)

    def batches(self, start: int, stop: int, size: int) -> Iterator[pa.Table]:
        return (self._table[at : min(stop, at + size)] for at in range(start, stop, size))


def shuffled(
    row: Schema, test: Blocks, measure: Callable[[Blocks], dict[str, float]]
) -> dict[str, dict[str, float]]:
    """Return, for each column, how the metrics change."""
    names = list(dict.fromkeys(name for column in row.inputs.values() for name in column.sources))
    if not row.inputs.keys() <= {NUMBERS, CATEGORIES} or len(names) * LEAST_ROWS > MAX_CELLS:
        return {}
    rows = Sample(test, most := min(MAX_ROWS, MAX_CELLS // len(names))).whole(None)
    before, changes = measure(_Held(rows)), {}
    rows = pa.concat_tables([rows] * min(REPEATS, most // len(rows))).combine_chunks()
    order = permutation(len(rows))
    for name in names:
        after = measure(_Held(_reordered(row, rows, name, order)))
        changes[name] = {metric: after[metric] - before[metric] for metric in before}
    return changes


def _reordered(row: Schema, rows: pa.Table, source: str, order: np.ndarray) -> pa.Table:
    for name, column in row.inputs.items():
        chosen = np.array([source_of(it) == source for it in column.names])
        if name == NUMBERS:
            matrix = columns.to_numpy(rows, name, column)
            values = columns.from_numpy(np.where(chosen, matrix[order], matrix), column)
        else:
            each = zip(columns.categories(rows, name), chosen, strict=True)
            fields = [cells.take(order) if is_chosen else cells for cells, is_chosen in each]
            values = pa.StructArray.from_arrays(fields, list(column.names))
        key = input_column(name)
        rows = rows.set_column(rows.column_names.index(key), key, values)
    return rows

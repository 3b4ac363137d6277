"""Tells rows that are alike by chance, as three yes/no columns make them, from copies."""

import numpy as np
import pyarrow as pa

from tpuflow.core import columns
from tpuflow.core.schema import CONTENT, LABEL, Schema, input_column
from tpuflow.data import hashing
from tpuflow.data.blocks import Blocks, Sample

SAMPLE_ROWS, SAMPLE_VALUES = 2**16, 2**22
FEW_KINDS = 16  # of rows, which then are categories themselves
CORRELATION = 2  # how much more often than independent columns would, rows may still be alike
DISAGREEING = 0.1  # copies have one label
MOST_RATERS = 50  # unless several people have labelled one measurement


def repeat_by_chance(row: Schema, rows: Blocks) -> bool:
    inputs, is_plain = row.inputs, row.is_plain
    width = sum(column.size for column in inputs.values()) if is_plain else 1
    sample = Sample(rows, max(1000, min(SAMPLE_ROWS, SAMPLE_VALUES // width)))
    names = [LABEL, CONTENT, *map(input_column, inputs if is_plain else ())]
    table = sample.whole(names)
    contents, labels = table[CONTENT].to_numpy(), hashing.of_values(table[LABEL].combine_chunks())
    firsts = np.unique(contents, return_index=True)[1]
    if not is_plain:  # one or two pictures or phrases for each class are all that there is to learn
        return len(firsts) <= min(FEW_KINDS, 2 * len(np.unique(labels)), len(table) / 4)
    cells, alike = _cells(row, table), _alike(contents)
    disagree = _alike(contents + labels) < (1 - DISAGREEING) * alike
    if any(map(_is_measured, cells)):
        return disagree and alike * rows.rows > MOST_RATERS
    if disagree and alike * rows.rows >= 1:
        return True
    expected = np.prod([_alike(cells_of) for cells_of in cells])
    # The share of all possible rows that are there.
    filled = len(firsts) * np.prod(
        [_alike(cells_of[firsts], with_itself=True) for cells_of in cells]
    )
    is_expected = expected * rows.rows >= 1 and alike <= CORRELATION * expected
    return bool(len(firsts) <= FEW_KINDS or filled >= 0.5 or is_expected)


def _cells(row: Schema, table: pa.Table) -> list[np.ndarray]:
    cells = list[np.ndarray]()
    for name, column in row.inputs.items():
        if column.kind == "categories":
            cells += map(hashing.of_values, columns.categories(table, name))
        else:
            cells += list(columns.to_numpy(table, name, column).reshape(len(table), -1).T)
    return cells


def _alike(values: np.ndarray, with_itself: bool = False) -> float:
    """The probability that two rows have one value."""
    counts, self_pairs = np.unique(values, return_counts=True)[1], int(not with_itself)
    return float(counts @ (counts - self_pairs) / max(1, len(values) * (len(values) - self_pairs)))


def _is_measured(values: np.ndarray) -> bool:
    """Whether it has many values of four digits or more, which two rows seldom share by chance."""
    distinct = np.unique(values[np.isfinite(values)]) if values.dtype.kind == "f" else values[:0]
    some = distinct[:: 1 + len(distinct) // 64]
    are_long = [np.float32(f"{value:.3g}") != value for value in some]
    is_dense = len(distinct) > 1 and np.ptp(distinct) < 4 * len(distinct) * np.diff(distinct).min()
    return len(distinct) > FEW_KINDS and sum(are_long) > len(some) / 2 and not is_dense

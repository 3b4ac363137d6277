"""Fits a table's schema: how each column is read, in training and in every later prediction."""

import collections
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core.errors import InputError
from tpuflow.core.schema import CATEGORIES, ColumnSchema, Preprocessing, TableSchema
from tpuflow.core.spellings import TRUTHS, truths_among
from tpuflow.data.sources.contract import Facts, Request
from tpuflow.data.table import decimals
from tpuflow.data.table.cells import Cells

# Beyond this ratio of size to spread, float32 would leave a column few different values.
MAX_SIZE_TO_SPREAD = 2**12


def column_schema(
    sampled: Sequence[Cells], said: pa.Array, numbers: np.ndarray, rows: int
) -> ColumnSchema:
    """From a sample's cells, its categories and its numbers, apart from the decimal mark."""
    units = collections.Counter[str]()
    for cells in sampled:
        signs, counts = np.unique(cells.units[abs(cells.numbers) > 0], return_counts=True)
        units.update(dict(zip(signs.tolist(), counts.tolist(), strict=True)))
    bare = units.pop("", 0)
    [(unit, count)] = units.most_common(1) or [("", 0)]
    finite = numbers[np.isfinite(numbers)]
    return ColumnSchema(
        unit="" if unit == "%" and count < bare else unit,
        offset=_offset(finite),
        is_complete=len(said) == rows,
        **_spellings(pc.unique(said)[:4096].to_pylist()),
    )


def with_marks(
    request: Request,
    table: TableSchema,
    facts: Facts,
    numeric: Collection[str],
    used: Collection[str],
) -> dict[str, ColumnSchema]:
    """Return each column's schema, with the decimal mark that this source shows for it."""
    columns = dict(table.columns)
    telling = {name: column_facts for name, column_facts in facts.items() if name in numeric}
    for name, column_facts in facts.items():
        stored, others = (
            columns.get(name, ColumnSchema(unit=None)),
            [telling[n] for n in telling if n != name],
        )
        mark, doubt = decimals.decide(name, column_facts, others, stored)
        # A sample may leave open what the rest of the source tells.
        if doubt and name in used and request.facts is not None:
            raise InputError(f"{request.key}: {doubt}")
        if name in used and stored.unit == "" and len(units := _units(column_facts)) > 1:
            raise InputError(
                f"{request.key}: the column {name} has amounts in {' and in '.join(units)}. "
                "Convert them to one unit."
            )
        found = {
            "decimal": mark,
            "has_thousands": bool(mark) and decimals.has_thousands(column_facts, mark),
        }
        if name in columns or mark == ",":
            columns[name] = stored.model_copy(update=found)
    return columns


def table_of(preprocessing: Preprocessing) -> TableSchema | None:
    """A model of 0.1.0 has none, but its vocabularies tell how its categories were spelled."""
    inputs = preprocessing.row.inputs
    if preprocessing.table or not any(column.names for column in inputs.values()):
        return preprocessing.table
    names = inputs[CATEGORIES].names if CATEGORIES in inputs else ()
    found = dict(zip(names, map(_spellings, preprocessing.vocabularies), strict=True))
    return TableSchema(
        columns={n: ColumnSchema(unit=None, **fields) for n, fields in found.items()}
    )


def _units(facts: Mapping[str, str]) -> list[str]:
    return sorted(fact.removeprefix("unit ") for fact in facts if fact.startswith("unit "))


def _spellings(categories: Collection[str]) -> dict[str, Any]:
    truths = truths_among(categories)
    truths = () if truths == TRUTHS[-1] and len(categories) < 2 else truths
    widths = {len(name) if name.isascii() and name.isdigit() else 0 for name in categories}
    is_padded = len(widths) == 1 and any(name[0] == "0" and name[1:] for name in categories)
    are_whole = bool(categories) and all(re.fullmatch(r"0|[1-9][0-9]*", n) for n in categories)
    return {"truths": truths, "digits": widths.pop() if is_padded else int(are_whole)}


def _offset(numbers: np.ndarray) -> float:
    """A round number, so that it stays the same while the source grows."""
    if not len(numbers):
        return 0
    low, middle, high = np.quantile(numbers, [0.1, 0.5, 0.9], method="nearest").tolist()
    if not 0 < (high - low) * MAX_SIZE_TO_SPREAD < abs(middle):
        return 0
    step = 16.0 ** math.ceil(math.log(high - low, 16) + 1)
    return round(middle / step) * step

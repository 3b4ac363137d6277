"""Turns a column of dates into the numbers and categories that a model can learn from."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from tpuflow.core.schema import ColumnSchema
from tpuflow.data.sources.contract import Facts
from tpuflow.data.table import times
from tpuflow.data.table.cells import Cells
from tpuflow.data.table.roles import Reject

DAY = 86_400
NUMBERS, CATEGORIES = ("days since 1970", "day", "hour"), ("weekday", "month")
WEEKDAYS = pa.array(["thu", "fri", "sat", "sun", "mon", "tue", "wed"])  # as 1970 began


def named(column: str, parts: tuple[str, ...]) -> list[str]:
    return [f"{column} ({part})" for part in parts]


def parts_of(name: str, cells: Cells, reject: Reject, facts: Facts) -> dict[str, Cells]:
    seconds = times.seconds(cells, cells.column.day_first, shown := dict[str, str]())
    facts[_facts_key(name)] = times.of_order(shown)
    # What is missing among numbers is so here too, and a number is no date.
    is_wrong = (cells.words & np.isnan(seconds)) | np.isfinite(cells.numbers)
    reject(is_wrong, cells, f"its {name} is {{}}, which is no date")
    unknown = is_wrong | ~cells.words
    days, rest = np.divmod(known := np.where(unknown, 0, seconds), DAY)
    dates = days.astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    values = known / DAY, 1 + (dates - months).astype(int), rest / 3600, 1 + months.astype(int) % 12
    *numbers, month = (pa.array(it, mask=unknown) for it in values)
    weekday = WEEKDAYS.take(pa.array(days.astype(int) % 7, mask=unknown))
    every = zip(named(name, NUMBERS + CATEGORIES), (*numbers, weekday, month), strict=True)
    return {part: Cells(array) for part, array in every}


def with_order(
    key: str, name: str, columns: Mapping[str, ColumnSchema], facts: Facts
) -> ColumnSchema:
    """This source says whether the day comes first, or else the model's own data has."""
    stored = columns.get(name, ColumnSchema(unit=None))
    order = times.is_day_first(name, facts.get(_facts_key(name), {}), key, stored.day_first)
    return stored.model_copy(update={"day_first": order})


def _facts_key(name: str) -> str:
    return f"{name} (order)"

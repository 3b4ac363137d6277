"""Reads a column of times as seconds, or as the numbers that it holds."""

import datetime
import math
import re
from collections.abc import Mapping

import dateutil.parser
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core.errors import InputError
from tpuflow.data.table.cells import Cells

FACTS = "(times)"  # in place of a column's name, among facts
_DAY_FIRST, _MONTH_FIRST, EITHER = "day first", "month first", "either"
_NUMBERS, _DATES = "numbers", "dates"
_OPEN_ORDER = re.compile(r"(\d\d?)([-/.])(\d\d?)\2\d{2,4}\b")
_ZONED = re.compile(r":\d\d(\.\d+)? ?(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)$")
_START = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def seconds(cells: Cells, day_first: bool | None, facts: dict[str, str]) -> np.ndarray:
    """NaN for what is no time. What the cells show of how they are written is added to `facts`."""
    values = cells.values
    if not pa.types.is_temporal(values.type):
        values = cells.text
    for zone in (None, "UTC"):
        try:
            values[:16].cast(kind := pa.timestamp("us", zone), safe=False)  # it is slow to fail
            counted = values.cast(kind, safe=False).cast(pa.int64()).cast(pa.float64(), safe=False)
        except pa.ArrowException:
            continue
        facts |= dict(zip([_DATES], map(str, values.drop_null()), strict=False))
        return counted.to_numpy(False) / 1e6
    found = cells.numbers.copy()
    facts |= dict(zip([_NUMBERS], map(str, cells.text.filter(np.isfinite(found))), strict=False))
    coded = pc.dictionary_encode(cells.text.filter(cells.words))
    parsed = np.array([_parsed(text, day_first, facts) for text in coded.dictionary.to_pylist()])
    found[cells.words] = parsed[coded.indices.to_numpy()]
    return found


def are_dates(facts: Mapping[str, str]) -> bool:
    return _DATES in facts


def are_absolute(facts: Mapping[str, str]) -> bool:
    """Whether they are counted from midnight in UTC, and not from a local one."""
    return _NUMBERS in facts or bool(_ZONED.search(facts.get(_DATES, "")))


def of_order(facts: Mapping[str, str]) -> dict[str, str]:
    return {fact: facts[fact] for fact in (_DAY_FIRST, _MONTH_FIRST, EITHER) if fact in facts}


def is_day_first(
    column: str, facts: Mapping[str, str], key: str = "data.time", usual: bool | None = None
) -> bool | None:
    for one, other in ((_DAY_FIRST, _MONTH_FIRST), (_NUMBERS, _DATES)):
        if one in facts and other in facts:
            raise InputError(
                f"{key}: {column} holds both {facts[one]!r:.40} and {facts[other]!r:.40}. "
                "Write all of them as 2026-12-31."
            )
    if {_DAY_FIRST, _MONTH_FIRST} & facts.keys():
        return _DAY_FIRST in facts
    if EITHER in facts and usual is None:
        raise InputError(
            f"{key}: no date in {column} shows whether {facts[EITHER]!r:.40} starts with "
            "the day or the month. Write them as 2026-12-31."
        )
    return usual


def _parsed(text: str, day_first: bool | None, facts: dict[str, str]) -> float:
    if order := _OPEN_ORDER.match(text):
        first, second = int(order[1]), int(order[3])
        shown = _MONTH_FIRST if second > 12 else EITHER
        facts.setdefault(_DAY_FIRST if first > 12 or order[2] == "." else shown, text)
    if not re.search(r"\d", text) or len(text) > 100:  # or `May` would be a date
        return math.nan
    try:
        time = dateutil.parser.parse(text, default=_START, dayfirst=bool(order and day_first))
    except (ValueError, OverflowError):
        return math.nan
    facts.setdefault(_DATES, text)
    return (time - _START).total_seconds()

"""Finds the columns that are bound to move with the calendar, and so are not compared."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

RISING, RISING_IN_FILE = 0.8, 0.9  # the least rank correlation with time, or with the row's place
TURNOVER = 0.1  # of the newest fifth's values that the rest lacks
DAY = 86_400
_CALENDAR = re.compile(
    r"(.*[ _.-](?<!per.))?(year|yr|quarter|season|month|mnth|week|weekday|day|dow|doy|hour|date|dt"
    r"|datetime|timestamp|(day|week|month|hour).?of.?\w+|holiday|weekend)([ _](sin|cos|name))?"
    r"|.* \(.*\)"  # a part of a date
)
_DATE = r"^(\d{4}[-/.]\d\d?([-/.]\d\d?)?|\d\d?[-/.]\d\d?[-/.]\d{2,4})\b"
_DATE_RANGES = ((19000101, 21001231), *((9e8 * unit, 4.1e9 * unit) for unit in (1, 1e3, 1e6, 1e9)))
_IS_DATE, _FOLLOWS = "it is a date, or a part of one", "it moves with time"


def of_numbers(name: str, values: np.ndarray, times: np.ndarray | None) -> str:
    known = np.isfinite(values)
    values, times = values[known], None if times is None else times[known]
    if not len(values):
        return ""
    low, high = np.quantile(values, [0.01, 0.99])
    if _CALENDAR.fullmatch(name) or any(a <= low and high <= b for a, b in _DATE_RANGES):
        return _IS_DATE
    if values.min() == values.max() or (times is not None and times.min() == times.max()):
        return ""
    order = np.arange(len(values)) if times is None else times
    rises = abs(np.corrcoef(_ranks(values), _ranks(order))[0, 1])
    is_rising = rises > (RISING_IN_FILE if times is None else RISING)
    return _FOLLOWS if is_rising or _is_daily(values, times) else ""


def of_categories(name: str, values: pa.Array, times: np.ndarray | None) -> str:
    if not len(given := values.drop_null()):
        return ""
    if _CALENDAR.fullmatch(name) or pc.all(pc.match_substring_regex(given, _DATE)).as_py():
        return _IS_DATE
    if times is None:
        return ""
    codes = given.dictionary_encode().indices.to_numpy()
    older, newest = np.split(codes, [len(codes) * 4 // 5])
    # Among very many categories, some are new by chance alone.
    by_chance = np.mean(np.bincount(codes)[codes] == 1)
    turns_over = np.mean(~np.isin(newest, older)) > TURNOVER + by_chance
    return (
        _FOLLOWS if turns_over or _is_daily(codes, times[values.is_valid().to_numpy(False)]) else ""
    )


def _ranks(values: np.ndarray) -> np.ndarray:
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[which]


def _is_daily(values: np.ndarray, times: np.ndarray | None) -> bool:
    """Whether it has one value a day, as the weather has. The rows are in order of time."""
    if times is None:
        return False
    changes = np.diff(values) != 0
    for days in (times, times // DAY, times // (1000 * DAY)):
        is_new_day = np.diff(days) != 0
        if is_new_day.mean() < 0.2 and changes.any() and not changes[~is_new_day].any():
            return True
    return False

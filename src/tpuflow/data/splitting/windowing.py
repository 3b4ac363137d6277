"""Keeps the rows whose `data.time` lies in the run's window.

Parts are first prepared with all their rows, so one that lies wholly inside serves every night.
"""

import contextlib
import datetime
import math
import zoneinfo
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tpuflow.config.dates import Window
from tpuflow.core.errors import InputError
from tpuflow.data.splitting.rule import SplitRule
from tpuflow.data.splitting.settling import Draft, keys_of
from tpuflow.data.table import times

_SECONDS_OF_1990, _SECONDS_OF_2100 = 631_152_000, 4_102_444_800
Clock = Callable[[datetime.date], float]  # gives a day's start, as the column would hold it


class Windowed(NamedTuple):
    rules: list[SplitRule | None]  # None for a part that lies wholly outside
    earlier: int = 0  # the rows that are left out
    later: int = 0
    span: str = ""  # of the times that are kept, if any are not


def windowed(drafts: Sequence[Draft], window: Window | None, facts: Mapping[str, str]) -> Windowed:
    whole = Windowed([draft.rule for draft in drafts])
    sample = (
        next((keys.time[0] for keys, _ in keys_of(drafts) if len(keys.time)), math.nan)
        if window
        else math.nan
    )
    if not window or math.isnan(sample):
        return whole
    if not (clock := _clock(float(sample), window, facts)):
        if window.first:
            raise InputError(
                f"data.window_days: data.time holds numbers such as {sample:g}, which are no dates "
                "or Unix times. Name a column of those, or remove it."
            )
        return whole
    start = clock(window.first) if window.first else -math.inf
    end = clock(window.last + datetime.timedelta(1))
    rules, earlier, later, spans = list[SplitRule | None](), 0, 0, []
    for draft, (keys, _) in zip(drafts, keys_of(drafts), strict=True):
        kept = keys.time[(keys.time >= start) & (keys.time < end)]
        earlier += int(np.sum(keys.time < start))
        later += int(np.sum(keys.time >= end))
        spans += [(float(kept.min()), float(kept.max()))] if len(kept) else []
        if len(kept) == len(keys.time):
            rules.append(draft.rule)
        else:
            rules.append(draft.rule.model_copy(update={"span": spans[-1]}) if len(kept) else None)
    if not spans:
        raise InputError(
            f"data.time: no row lies in the days {window}: {earlier:,} are earlier, and "
            f"{later:,} later. Check the run's date and data.window_days."
        )
    span = f"{np.min(spans)} to {np.max(spans)}" if earlier or later else ""
    return Windowed(rules, earlier, later, span)


def _clock(sample: float, window: Window, facts: Mapping[str, str]) -> Clock | None:
    """Nothing, for numbers that only give an order."""
    zone = zoneinfo.ZoneInfo(window.zone) if times.are_absolute(facts) else datetime.UTC

    def seconds(day: datetime.date) -> float:
        return datetime.datetime.combine(day, datetime.time(), zone).timestamp()

    if times.are_dates(facts):
        return seconds
    digits = f"{sample:.0f}"
    is_past = _SECONDS_OF_1990 <= sample < seconds(window.last + datetime.timedelta(366))
    if len(digits) in (8, 10, 12, 14) and digits[:2] in ("19", "20") and not is_past:
        with contextlib.suppress(ValueError):  # as in 20261231, perhaps with the hour and more
            datetime.date.fromisoformat(digits[:8])
            return lambda day: int(f"{day:%Y%m%d}") * 10 ** (len(digits) - 8)
    units = (n for n in (1, 1e3, 1e6, 1e9) if _SECONDS_OF_1990 <= sample / n < _SECONDS_OF_2100)
    return (lambda day: seconds(day) * unit) if (unit := next(units, 0)) else None

"""Five-field cron in a time zone, spelt so that both platforms read the same moments from it."""

import datetime
import itertools
import re
import zoneinfo
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cronsim import CronSim, CronSimError

from tpuflow.config.dates import zone_named
from tpuflow.core.errors import InputError

SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
HORIZON_DAYS = 2 * 366  # over which two zones are compared
_MINUTES, _HOURS, _WEEKDAYS = frozenset(range(60)), frozenset(range(24)), frozenset(range(7))
_DAYS, _MONTHS = frozenset(range(1, 32)), frozenset(range(1, 13))
_NAMES = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|sun|mon|tue|wed|thu|fri|sat"


@dataclass(frozen=True)
class Cron:
    """Where both days and weekdays are limited, either makes it fire."""

    minutes: frozenset[int]
    hours: frozenset[int]
    days: frozenset[int]
    months: frozenset[int]
    weekdays: frozenset[int]
    zone: zoneinfo.ZoneInfo

    def __str__(self) -> str:
        """Plain numbers and ranges, because parsers differ on steps, names and Sunday as 7."""
        fields = (self.minutes, self.hours, self.days, self.months, self.weekdays)
        return " ".join(map(_spell, fields, (_MINUTES, _HOURS, _DAYS, _MONTHS, _WEEKDAYS)))

    def firings(self, after: datetime.datetime) -> Iterator[datetime.datetime]:
        return CronSim(str(self), after.astimezone(self.zone))

    def meets_a_clock_change(self, now: datetime.datetime) -> bool:
        """Whether it names a time that is skipped or repeated, on which platforms differ."""
        if self.hours == _HOURS:
            return False
        midnight = now.astimezone(self.zone).replace(hour=0, second=0, microsecond=0)
        for day, hour in itertools.product(range(366), self.hours):
            moment = midnight + datetime.timedelta(days=day, hours=hour)
            moment = moment.replace(minute=min(self.minutes))
            if moment.replace(fold=0).utcoffset() != moment.replace(fold=1).utcoffset():
                return True
        return False


def parse(text: str, zone: str) -> Cron:
    fields = SHORTHANDS.get(text.strip().lower(), text).replace("?", "*").lower().split()
    shape = "Write minute, hour, day, month and weekday, as in '0 3 * * *'."
    if len(fields) != 5 or len(text) > 1000:
        raise InputError(f"--cron: {text!r:.80} does not have five fields. {shape}")
    if not re.fullmatch(rf"(?:[0-9*,/-]|{_NAMES})*", "".join(fields)):
        raise InputError(f"--cron: {text!r:.80} uses what the platforms lack, such as L. {shape}")
    try:
        read = CronSim(" ".join(fields), datetime.datetime.now(datetime.UTC))
    except CronSimError as error:
        raise InputError(f"--cron: {text!r:.80}: {error}. {shape}") from None
    days = frozenset(day for day in read.days if isinstance(day, int))
    weekdays = frozenset(day % 7 for day in read.weekdays if isinstance(day, int))
    if "*" not in fields[2] + fields[4]:
        if days == _DAYS or weekdays == _WEEKDAYS:
            days, weekdays = _DAYS, _WEEKDAYS
    elif days != _DAYS and weekdays != _WEEKDAYS:
        raise InputError(
            f"--cron: platforms differ on {text!r}, which steps through days and names weekdays "
            "too. Leave one of the two as *."
        )
    minutes, hours, months = map(frozenset, (read.minutes, read.hours, read.months))
    cron = Cron(minutes, hours, days, months, weekdays, zone_named("--timezone", zone))
    try:
        cron.firings(datetime.datetime.now(datetime.UTC))
    except CronSimError:
        raise InputError(f"--cron: {text!r:.80} names a day that its months lack.") from None
    return cron


def convert(cron: Cron, zone: zoneinfo.ZoneInfo, now: datetime.datetime) -> Cron:
    """Return the cron that fires at the same moments in another zone, or offer the nearest."""
    gaps = _gaps(cron.zone, zone, now.astimezone(datetime.UTC))
    shifted = [_shift(cron, gap, zone) for gap in gaps]
    nearest, exact = shifted[0]
    if exact and len(set(shifted)) == 1:
        return nearest
    if exact:
        why = f"which is the same until the clocks change on {list(gaps.values())[1]:%Y-%m-%d}"
    else:
        why = "which does not fire at quite the same moments"
    raise InputError(
        f"--timezone: the cluster keeps its schedules in {zone}, where no cron fires at the "
        f"moments of '{cron}' in {cron.zone}. The nearest is --cron '{nearest}' --timezone {zone}, "
        f"{why}. If the cluster has another zone, set kubeflow.timezone."
    )


def _gaps(
    one: zoneinfo.ZoneInfo, other: zoneinfo.ZoneInfo, now: datetime.datetime
) -> dict[int, datetime.datetime]:
    """Return each number of minutes by which `other` is ahead, and when that first holds."""

    def offsets(moment: datetime.datetime) -> list[int]:
        spans = (moment.astimezone(zone).utcoffset() for zone in (one, other))
        return [int(span.total_seconds()) // 60 if span else 0 for span in spans]

    gaps: dict[int, datetime.datetime] = {}
    days = (now + datetime.timedelta(days=day) for day in range(HORIZON_DAYS))
    for today, tomorrow in itertools.pairwise(days):
        # Two zones may change their clocks hours apart, so such a day is looked at closely.
        for minutes in range(0, 24 * 60, 15) if offsets(today) != offsets(tomorrow) else (0,):
            moment = today + datetime.timedelta(minutes=minutes)
            behind, ahead = offsets(moment)
            gaps.setdefault(ahead - behind, moment)
    return gaps


def _shift(cron: Cron, gap: int, zone: zoneinfo.ZoneInfo) -> tuple[Cron, bool]:
    """Return the cron moved by some minutes, and whether that is exact."""
    moved = sorted(60 * hour + minute + gap for hour in cron.hours for minute in cron.minutes)
    minutes, hours = frozenset(m % 60 for m in moved), frozenset(m // 60 % 24 for m in moved)
    exact = len(minutes) * len(hours) == len(moved)
    if not exact:
        hours = frozenset(m // 60 % 24 for m in moved if m % 60 == moved[0] % 60)
    result = replace(cron, minutes=minutes, hours=hours, zone=zone)
    carries = {m // (24 * 60) for m in moved}
    if carries == {0} or (cron.days, cron.months, cron.weekdays) == (_DAYS, _MONTHS, _WEEKDAYS):
        return result, exact
    carry = moved[len(moved) // 2] // (24 * 60)
    result = replace(result, weekdays=frozenset((day + carry) % 7 for day in cron.weekdays))
    exact = exact and len(carries) == 1
    if cron.days == _DAYS:
        return result, exact and cron.months == _MONTHS
    days = frozenset(day + carry for day in cron.days)
    # A day that every month has, before and after, stays in its month.
    exact = exact and days | cron.days <= set(range(1, 29))
    exact = exact and (cron.weekdays == _WEEKDAYS or cron.months == _MONTHS)
    return replace(result, days=frozenset(min(max(day, 1), 31) for day in days)), exact


def _spell(values: frozenset[int], every: frozenset[int]) -> str:
    if values == every:
        return "*"
    runs = itertools.groupby(enumerate(sorted(values)), lambda pair: pair[1] - pair[0])
    spans = [[value for _, value in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)

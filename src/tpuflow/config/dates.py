"""A run's date, and the days whose rows it trains on."""

import datetime
import zoneinfo

from tpuflow.core.errors import InputError, suggest
from tpuflow.core.manifests import Record

_DAYS_AGO = {"today": 0, "yesterday": 1}


class Window(Record):
    """Both days belong to it."""

    first: datetime.date | None = None
    last: datetime.date
    zone: str = "UTC"  # that those days are in

    def __str__(self) -> str:
        return f"from {self.first} to {self.last}" if self.first else f"up to {self.last}"

    def lacks(self, text: str | None) -> bool:
        """Whether a partition's value is plainly a day outside it."""
        try:
            moment = datetime.datetime.fromisoformat(text or "")
        except ValueError:
            return False
        day = (moment.astimezone(zoneinfo.ZoneInfo(self.zone)) if moment.tzinfo else moment).date()
        return not (self.first or day) <= day <= self.last


def zone_named(key: str, name: str) -> zoneinfo.ZoneInfo:
    if name == "UTC":  # which spares each step the search
        return zoneinfo.ZoneInfo(name)
    known = {
        zone.lower(): zone
        for zone in zoneinfo.available_timezones() - {"localtime", "Factory"} | {"UTC"}
    }
    if name.lower() not in known:
        hint = suggest(name, known.values())
        hint = hint if hint.startswith("Did") else "Name one such as Europe/London."
        raise InputError(f"{key}: {name!r:.80} is not a time zone. {hint}")
    return zoneinfo.ZoneInfo(known[name.lower()])


def day_of(moment: datetime.datetime | None, zone: str) -> datetime.date:
    """Of a moment, or of now."""
    now = datetime.datetime.now(datetime.UTC)
    return (moment or now).astimezone(zone_named("timezone", zone)).date()


def parse(key: str, text: str, zone: str) -> datetime.date:
    if (word := text.strip().lower()) in _DAYS_AGO:
        return day_of(None, zone) - datetime.timedelta(_DAYS_AGO[word])
    try:
        moment = datetime.datetime.fromisoformat(word.upper().replace("/", "-"))
        day = day_of(moment, zone) if moment.tzinfo else moment.date()
    except (ValueError, OverflowError):
        day = datetime.date.min
    if not 1900 <= day.year <= 2999:
        raise InputError(f"{key}: {text!r:.80} is no date. Write it as 2026-12-31, or yesterday.")
    return day

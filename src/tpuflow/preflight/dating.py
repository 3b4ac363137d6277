"""Gives a run its date, and its sources the places that follow from that."""

import datetime
from concurrent.futures import ThreadPoolExecutor

from tpuflow.config import dates, locations, sources
from tpuflow.config.settings import Settings
from tpuflow.config.settings_file import settings_from
from tpuflow.core import progress, user_code
from tpuflow.core.errors import InputError
from tpuflow.preflight import checks
from tpuflow.runs.artifacts import Run

SHOWN = 5


def follows_date(settings: Settings, pipeline: str) -> bool:
    read = checks.sources_read(settings, pipeline)
    if read.keys() - {"predict.source"} and checks.has_time(settings):
        return True
    entries = [(key, it) for key, source in read.items() for it in sources.entries(source)]
    if own := [(key, it) for key, it in entries if user_code.is_reference(it)]:
        from tpuflow.data.sources.custom import takes_date

        if any(takes_date(it, key) for key, it in own):
            return True
    return any(map(sources.is_dated, read.values()))


def dated(run: Run, before: Run | None, given: str, moment: datetime.datetime | None) -> Run:
    """A date that is `given` comes first, then that of the run which is resumed, and then that
    of `moment`, which is when the platform was to start it."""
    settings, earlier = run.settings, before.date if before else None
    is_dated = follows_date(settings, run.pipeline)
    day = dates.parse("date", given, settings.timezone) if given else earlier
    day = day or dates.day_of(moment, settings.timezone)
    if earlier and day != earlier and is_dated:
        raise InputError(
            f"date: the run {run.run_id} is for {earlier}. Leave the date out to resume it, or "
            "use a new run id."
        )
    changes: dict[str, object] = {}
    for key, source in checks.sources_read(settings, run.pipeline).items():
        days = settings.data.window_days if key in ("data.source", "data.mixture") else None
        if sources.is_dated(source) and key == "data.mixture":
            changes[key] = [
                {"source": _places(key, it.source, day, days), "weight": it.weight}
                for it in settings.data.mixture
            ]
        elif sources.is_dated(source):
            changes[key] = _places(key, source, day, days)
    found = {"date": day, "is_dated": is_dated, "window": _window(settings, day)}
    if changes:
        found["settings"] = settings_from(settings.model_dump(), changes.items())
    return run.model_copy(update=found)


def _window(settings: Settings, day: datetime.date) -> dates.Window | None:
    if not checks.has_time(settings):
        return None
    # A source that ends with yesterday's partition still has as many days as were asked for.
    lag, days = (
        max(sources.offsets(settings.data.all_sources), default=0),
        settings.data.window_days,
    )
    return dates.Window(
        first=day + datetime.timedelta(lag + 1 - days) if days else None,
        last=day,
        zone=dates.zone_named("timezone", settings.timezone).key,
    )


def _places(key: str, source: str, day: datetime.date, window_days: int | None) -> str:
    """A window may lack some days. A place that is named for one day must be there."""
    days = [day - datetime.timedelta(ago) for ago in reversed(range(window_days or 1))]
    places = []
    for entry in sources.entries(source):
        wanted = list(dict.fromkeys(sources.on_day(entry, each) for each in days))
        if len(wanted) == 1:
            places += wanted
            continue
        with ThreadPoolExecutor(16) as pool:
            paths = map(locations.source_path, wanted)
            are_there = dict(
                zip(wanted, pool.map(lambda p: checks.exists(key, p), paths), strict=True)
            )
        lacking = [place for place in reversed(wanted) if not are_there[place]]
        if len(lacking) == len(wanted):
            raise InputError(
                f"{key}: nothing from {wanted[0]} to {wanted[-1]} exists. Check the pattern, the "
                "run's date, and that the partitions have landed."
            )
        if lacking:
            progress.warn(
                f"{key}: {len(lacking):,} of the window's {len(wanted):,} places do not exist, "
                f"such as {', '.join(lacking[:SHOWN])}"
            )
        places += [place for place in wanted if are_there[place]]
    return sources.joined(places)

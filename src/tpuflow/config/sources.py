"""How a source names several places, and places that follow the run's date."""

import datetime
import json
import posixpath
import re
from collections.abc import Iterable
from typing import Any

from tpuflow.config import yaml_text

_DATE = re.compile(r"\{date(?:([-+]\d{1,4})d)?(?::([^{}]+))?\}")
_MISTYPED = re.compile(r"\{\s*(run_)?date", re.IGNORECASE)


def as_text(value: Any) -> Any:
    """A list is held as JSON, so that it fits the run form's one text box."""
    if isinstance(value, str) and re.fullmatch(r'\[.*[,"].*\]', value, re.DOTALL):
        value = yaml_text.parse(value, "The list of sources")
    listed = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(entry, str) for entry in listed):
        raise ValueError("should be a text or a list of texts (put quotes around a {date})")
    if any(_MISTYPED.search(_DATE.sub("", entry)) for entry in listed):
        raise ValueError("should write its date as {date} or {date-1d} or {date:%Y/%m/%d}")
    return joined(listed)


def joined(places: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(filter(None, places)))
    return json.dumps(distinct, ensure_ascii=False) if distinct[1:] else "".join(distinct)


def entries(source: str) -> list[str]:
    return json.loads(source) if source.startswith('["') and source.endswith('"]') else [source]


def short_names(given: list[str]) -> list[str]:
    """Of several sources: each one's first place, without the folder that all share."""
    firsts = [entries(source)[0] for source in given]
    shared = common_folder(firsts)
    return [place.removeprefix(shared).strip("/") or place for place in firsts]


def is_dated(source: str) -> bool:
    return bool(_DATE.search(source))


def offsets(source: str) -> list[int]:
    """In days from the run's date, of each pattern."""
    return [int(found[1] or 0) for found in _DATE.finditer(source)]


def on_day(entry: str, day: datetime.date) -> str:
    def written(found: re.Match[str]) -> str:
        return (day + datetime.timedelta(int(found[1] or 0))).strftime(found[2] or "%Y-%m-%d")

    return _DATE.sub(written, entry)


def undated_part(entry: str) -> str:
    """The entry, or the folder before its first date."""
    found = _DATE.search(entry)
    return posixpath.dirname(entry[: found.start()]) if found else entry


def common_folder(places: list[str]) -> str:
    """Nothing, if they lie in different buckets."""
    heads = [re.split(r"[*?\[]", place)[0].split("/")[:-1] for place in places]
    shared = posixpath.commonprefix(heads)
    if any("://" in place for place in places):
        return "/".join(shared) if len(shared) > 2 else ""
    return "/".join(shared) or "/"

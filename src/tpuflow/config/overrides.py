"""`KEY=VALUE` changes to settings, from `--set` and from the run form."""

import copy
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from tpuflow.config import yaml_text
from tpuflow.core.errors import InputError

_ASSIGNMENT = re.compile(r"\s*([\w-]+(?:\.[\w-]+){0,15})\s*=(.*)", re.DOTALL)


def parse(assignments: Iterable[str]) -> list[tuple[str, Any]]:
    changes = []
    for assignment in assignments:
        if not (match := _ASSIGNMENT.fullmatch(assignment)):
            raise InputError(f"{assignment!r:.80} is not KEY=VALUE, as in train.steps=500.")
        key, text = match[1], match[2].strip()
        structured = text[:1] + text[-1:] in ("{}", "[]") or text in ("", "null")
        changes.append((key, yaml_text.parse(text, key) if structured else text))
    return changes


def split(field: str) -> list[str]:
    """Split the run form's one text box, whose values may hold spaces, into assignments."""
    try:
        words = shlex.split(field)
    except ValueError as error:
        raise InputError(f"overrides: {error}. Put a value with a quote in other quotes.") from None
    assignments: list[str] = []
    for word in words:
        if assignments and not _ASSIGNMENT.fullmatch(word):
            assignments[-1] += f" {word}"
        else:
            assignments.append(word)
    # Separators go, unless one is the whole value, as it may be of predict.stop.
    return [re.sub(r"(?<=[^=,; ])[,; ]+$", "", assignment) for assignment in assignments]


def apply(document: Mapping[str, Any], changes: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return `document` with the changes made. A key with no value goes back to its default."""
    result = copy.deepcopy(dict(document))
    for key, value in changes:
        *sections, leaf = key.split(".")
        place = result
        for section in sections:
            if not isinstance(place.get(section), dict):
                place[section] = {}
            place = place[section]
        place[leaf] = value
    return result

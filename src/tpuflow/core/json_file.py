"""Reads the small JSON files that come with a user's model."""

import json
from typing import Any

from tpuflow.core import storage
from tpuflow.core.errors import InputError

MAX_BYTES = 100 * 2**20


def read_object(key: str, uri: str) -> dict[str, Any]:
    """Return the object in a file, or an empty one where there is no such file."""
    return _read(key, uri, dict)


def read_list(key: str, uri: str) -> list[dict[str, Any]]:
    return [entry if isinstance(entry, dict) else {} for entry in _read(key, uri, list)]


def _read(key: str, uri: str, kind: type) -> Any:
    if not storage.is_file(uri):
        return kind()
    with storage.open_file(uri) as file:
        content = file.read(MAX_BYTES)
    try:
        found = json.loads(content)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, kind):
        what = "object" if kind is dict else "list"
        raise InputError(f"{key}: {uri} is not a whole JSON {what}. Mend it, or fetch it again.")
    return found

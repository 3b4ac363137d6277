"""Reads a settings file, over those that it `extends`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tpuflow.config import yaml_text
from tpuflow.core.errors import InputError

KEY = "extends"
MAX_FILES = 32


class Layer(NamedTuple):
    folder: Path  # that its relative paths start at
    document: dict[str, Any]


def layers(path: Path, chain: tuple[Path, ...] = ()) -> list[Layer]:
    """Each is to be laid over those before it."""
    if path.resolve() in map(Path.resolve, chain):
        raise InputError(f"{KEY}: {chain[-1]} leads back to {path}. Remove one of the links.")
    document, folder = _read(path, chain), path.absolute().parent
    bases = document.pop(KEY, None) or []
    found = list[Layer]()
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, str) or "://" in base:
            raise InputError(f"{KEY}: in {path}, must name a local file, or a list of them.")
        more = layers(Path(os.path.normpath(folder / os.path.expanduser(base))), (*chain, path))
        found += [layer for layer in more if layer not in found]  # as two may share a base
        if len(found) + len(chain) >= MAX_FILES:
            raise InputError(f"{KEY}: {path} leads to over {MAX_FILES} files. Merge some.")
    return [*found, Layer(folder, document)]


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Sections are merged key by key. Any other value replaces the base's, and so does `{}`."""
    result = dict(base)
    for key, value in changes.items():
        is_section = isinstance(value, dict) and value and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if is_section else value
    return result


def _read(path: Path, chain: tuple[Path, ...]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(yaml_text.MAX_BYTES + 1)
    except OSError as error:
        why = f", which {chain[-1]} {KEY}" if chain else ""
        raise InputError(f"Cannot read the settings file {path}{why}: {error.strerror}.") from None
    document = yaml_text.parse(content, str(path))
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold settings, one a line, starting with 'name: my-model'.")
    return document

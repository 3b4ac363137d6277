"""Turns pydantic's findings into one message that names the key and the fix."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from tpuflow.core.errors import InputError, suggest

Model = TypeVar("Model", bound=BaseModel)


def validate(kind: type[Model], values: Mapping[str, Any], prefix: str = "") -> Model:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, so it is the one to report.
        finding = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    key = ".".join(part for part in finding["loc"] if isinstance(part, str) and part != "[key]")
    if finding["type"] == "extra_forbidden":
        raise InputError(f"{prefix}{key}: unknown setting. {_nearest_key(kind, key)}")
    if finding["type"] == "missing":
        raise InputError(f"{prefix}{key}: is needed. Add it to the settings file.")
    if finding["type"] == "model_type":
        inside = [known for known in _keys(kind) if known.startswith(f"{key}.")]
        raise InputError(
            f"{prefix}{key}: holds further settings, such as {inside[0]}, and cannot be "
            f"{finding['input']!r:.80}."
        )
    wanted = finding["msg"].removeprefix("Input ").removeprefix("Value error, ").partition(",")[0]
    if finding["type"] == "literal_error":
        wanted = finding["msg"].removeprefix("Input ")
    raise InputError(f"{prefix}{key}: {wanted}, but is {finding['input']!r:.80}.")


def _keys(kind: type[BaseModel]) -> Iterator[str]:
    for name, field in kind.model_fields.items():
        yield name
        for held in (field.annotation, *get_args(field.annotation)):  # a section, or a list of them
            if isinstance(held, type) and not get_args(held) and issubclass(held, BaseModel):
                yield from (f"{name}.{inner}" for inner in _keys(held))


def _nearest_key(kind: type[BaseModel], key: str) -> str:
    section, _, leaf = key.rpartition(".")
    known = list(_keys(kind))
    if elsewhere := [name for name in known if name.rpartition(".")[2] == leaf]:
        return f"Did you mean {' or '.join(map(repr, elsewhere))}?"
    siblings = [name.rpartition(".")[2] for name in known if name.rpartition(".")[0] == section]
    return suggest(leaf, siblings)

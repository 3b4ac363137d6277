"""The settings as a JSON Schema and as the manual's tables, both from their own source."""

import ast
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from tpuflow.config.settings import Settings

Section = type[BaseModel]


def json_schema() -> dict[str, Any]:
    schema = Settings.model_json_schema()
    for kind in _sections(Settings):
        section = schema if kind is Settings else schema["$defs"][kind.__name__]
        for name, text in _descriptions(kind).items():
            section["properties"][name]["description"] = text
        for name, field in section["properties"].items():
            field.pop("title", None)
            if _section_in(kind.model_fields[name]):
                field.pop("default", None)
    schema["properties"]["extends"] = {
        "description": "Settings files that this one changes.",
        "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}],
    }
    schema["if"], schema["then"] = {"not": {"required": ["extends"]}}, {"required": ["name"]}
    del schema["required"]
    named = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return named | schema | {"title": "tpuflow settings"}


def tables() -> str:
    """In Markdown: one for the settings at the top, and one for each section."""
    said, head = _descriptions(Settings), "| Key | Default | Meaning |\n|---|---|---|\n"
    parts = {"": ""}
    for key, field, text in described(Settings):
        section = key.partition(".")[0] if "." in key else ""
        parts[section] = parts.get(section, "") + _row(key, field, text)
    return "\n".join(
        (f"## `{name}`\n\n{said[name]}\n\n" if name else "") + head + rows
        for name, rows in parts.items()
    )


def described(kind: Section, prefix: str = "") -> Iterator[tuple[str, FieldInfo, str]]:
    """Yield each setting's dotted key, its field and its description."""
    said = _descriptions(kind)
    for name, field in kind.model_fields.items():
        if inner := _section_in(field):
            yield from described(inner, f"{prefix}{name}.")
        else:
            yield prefix + name, field, said[name]


def _row(key: str, field: FieldInfo, text: str) -> str:
    default = None if field.is_required() else field.default
    default = ", ".join(default) if isinstance(default, tuple) else default
    shown = (
        "" if default in (None, "", (), [], {}) else f"`{str(default).replace('False', 'false')}`"
    )
    if get_origin(field.annotation) is Literal:
        others = [f"`{choice}`" for choice in get_args(field.annotation) if choice != default]
        text = f"Or {', '.join(others)}. {text}"
    return f"| `{key}` | {shown} | {text.removesuffix('.')} |\n"


def _section_in(field: FieldInfo) -> Section | None:
    return type(field.default) if isinstance(field.default, BaseModel) else None


def _sections(kind: Section) -> Iterator[Section]:
    yield kind
    for inner in filter(None, map(_section_in, kind.model_fields.values())):
        yield from _sections(inner)


def _descriptions(kind: Section) -> dict[str, str]:
    """Pydantic could read them itself, but would do so each time that a step starts."""
    [definition] = ast.parse(inspect.getsource(kind)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(text.value).split())
        for field, text in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }

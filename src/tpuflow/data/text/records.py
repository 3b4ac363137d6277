"""Undoes what Arrow does to chats, whose tools and calls differ in shape from row to row."""

import contextlib
import json
from typing import Any

import pyarrow as pa

from tpuflow.data.formats.contract import Batch


def records_of(batch: Batch) -> list[Any]:
    if isinstance(batch.content, list):
        return batch.content
    kinds = {name: column.type for name, column in batch.content.items()}
    return [{n: _as_written(it, kinds[n]) for n, it in row.items()} for row in batch.records()]


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """A struct has the fields of all rows, as nulls. `datasets` stores some as JSON instead."""
    if isinstance(value, dict):
        return {n: _as_written(it, kind.field(n).type) for n, it in value.items() if it is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(it, kind.value_type) for it in value]
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        with contextlib.suppress(ValueError, RecursionError):  # which its reader then reports
            return json.loads(value)
    return value


def is_padded(tools: Any) -> bool:
    """Such nulls last into JSON that is saved from Arrow. No schema of a property is null."""
    if isinstance(tools, dict) and isinstance(properties := tools.get("properties"), dict):
        return None in properties.values()
    inner = tools.values() if isinstance(tools, dict) else tools if isinstance(tools, list) else ()
    return any(map(is_padded, inner))


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(it) for name, it in value.items() if it is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value

"""Kinds of value that settings of several sections have."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tpuflow.config import sources
from tpuflow.config.yaml_text import typed


def _whole(value: Any) -> Any:
    """Accept `1e5` as a count, as people write it."""
    return typed(value) if isinstance(value, str) and "e" in value.lower() else value


def split_names(value: Any) -> Any:
    """Accept `a, b` as a list."""
    if not isinstance(value, str):
        return value
    return [name.strip() for name in value.split(",") if name.strip()]


Names = Annotated[tuple[str, ...], BeforeValidator(split_names, str | list[str])]
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_whole)]
Share = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
Source = Annotated[str, BeforeValidator(sources.as_text, str | list[str])]

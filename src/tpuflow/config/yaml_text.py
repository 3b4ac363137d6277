"""Reads YAML with every value left as text, so that `007`, `no` and `3e-4` mean what was meant.

The setting's own type then decides what a value is.
"""

import re
from typing import Any

import yaml

from tpuflow.core import decoding
from tpuflow.core.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 20_000
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,30})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def parse(content: bytes | str, origin: str) -> Any:
    if len(content) > MAX_BYTES:
        raise InputError(f"{origin} is over {MAX_BYTES >> 20} MiB. Is it the settings file?")
    too_much = InputError(
        f"{origin} nests deeper than {MAX_DEPTH} levels, or holds over {MAX_VALUES:,} values or "
        f"{MAX_BYTES >> 20} MiB of text. Is it the settings file?"
    )
    values = characters = 0  # aliases let a small file expand without end

    def convert(node: yaml.Node, depth: int) -> Any:
        nonlocal values, characters
        values += 1
        characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if depth > MAX_DEPTH or values > MAX_VALUES or characters > MAX_BYTES:
            raise too_much
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, depth + 1) for item in node.value]
        merged: dict[str, Any] = {}
        mapping: dict[str, Any] = {}
        for key, child in node.value:
            name, value = str(convert(key, depth + 1)), convert(child, depth + 1)
            if name == "<<" and isinstance(value, dict):
                merged |= value
            elif name in mapping:
                line = key.start_mark.line + 1
                raise InputError(f"{origin}, line {line}: {name!r} is given twice. Keep one.")
            else:
                mapping[name] = value
        return merged | mapping

    try:
        root = yaml.compose(_decode(content, origin), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tabs = "'\\t'" in str(error.problem)
        fix = "Indent with spaces, not tabs." if tabs else "Check the indentation and the quotes."
        raise InputError(f"{origin}{line} is not valid YAML: {error.problem}. {fix}") from None
    except (ValueError, OverflowError):
        raise InputError(
            f"{origin} has an escape that is no character. Use 'these' quotes."
        ) from None
    except yaml.YAMLError:
        raise InputError(f"{origin} is not text. Save it as UTF-8 YAML.") from None
    except RecursionError:
        raise too_much from None
    return convert(root, 0) if root else None


def _decode(content: bytes | str, origin: str) -> str:
    if isinstance(content, str):
        return content
    try:
        return content.decode(decoding.encoding_of(content))
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise InputError(f"{origin}, line {line} is not text. Save it as UTF-8 YAML.") from None


def typed(value: Any) -> Any:
    """Turn text into numbers and booleans, for values that have no declared type."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, str):
        return value
    if _INTEGER.fullmatch(value):
        return int(value)
    if _FLOAT.fullmatch(value):
        return float(value)
    return {"true": True, "false": False}.get(value.lower(), value)

"""A fingerprint of one class's code, which other edits to its file leave as it is."""

import ast
import functools
import hashlib
import inspect
import sys
from pathlib import Path

from tpuflow.core import user_code


@functools.cache
def class_fingerprint(kind: type) -> str:
    """Hash the class, the statements of its module that it reaches, and the neighbours they use."""
    module = sys.modules[kind.__module__]
    if not (files := user_code.files_of(module)) or files[0].suffix != ".py":
        return user_code.fingerprint_of(module)
    body = ast.parse(files[0].read_bytes()).body
    names, reached = {kind.__name__}, set[int]()
    while more := {n for n, it in enumerate(body) if _defined(it) & names} - reached:
        reached |= more
        names |= {node.id for n in more for node in ast.walk(body[n]) if isinstance(node, ast.Name)}
    values = (getattr(module, name) for name in sorted(names) if hasattr(module, name))
    parts = [ast.unparse(body[n]) for n in sorted(reached)]
    for value in values:
        home = inspect.getmodule(value)
        if home and Path(getattr(home, "__file__", None) or "") in files[1:]:
            parts.append(user_code.fingerprint_of(home))
        elif isinstance(value, int | float | str | tuple | list | dict) and " at 0x" not in (
            text := repr(value)
        ):
            parts.append(text)  # for a constant may be imported, or read from a file
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}

"""Imports the code that settings name, as a module or as a file."""

import ast
import contextlib
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from tpuflow.core.errors import InputError, TpuflowError, suggest

# The settings file's folder, for this process and its children. In a pod, the code is in the image.
CODE_PATH_VARIABLE = "TPUFLOW_CODE_PATH"

_packages: set[str] = set()

_INSIDE = re.compile(r"^<|/(jax|flax|optax|numpy|tpuflow|importlib|collections)/|/contextlib\.py")
REFERENCE = r"(?!(?:hf|tfds|gs|s3|file):)[^\W\d]\w*(\.\w+)*:[^\W\d]\w*"


def is_reference(text: str) -> bool:
    """Whether a setting has the form `package.module:Name`."""
    return bool(re.fullmatch(REFERENCE, text))


def has_raised(error: BaseException) -> bool:
    """Whether an error was raised in a package that the settings have named."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames) and frames[-1].f_globals.get("__name__", "").split(".")[0] in _packages


def look_in(folder: Path) -> None:
    os.environ[CODE_PATH_VARIABLE] = str(folder)


def find(reference: str, key: str) -> Any:
    module, name = _module_of(reference, key), reference.partition(":")[2]
    if not hasattr(module, name):
        callables = [n for n, found in vars(module).items() if callable(found) and n[0] != "_"]
        raise InputError(
            f"{key}: {module.__name__} has no {name!r:.80}. {suggest(name, callables):.500}"
        )
    return getattr(module, name)


def fingerprint(reference: str, key: str) -> str:
    return fingerprint_of(_module_of(reference, key))


def fingerprint_of(module: ModuleType) -> str:
    """Hash a module's source, with that of the neighbours which it imports."""
    if not (files := files_of(module)):
        return ""
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def files_of(module: ModuleType) -> list[Path]:
    if not (source := getattr(module, "__file__", None)):
        return []
    file, top = Path(source), module.__name__.partition(".")[0]
    root = file.parents[module.__name__.count(".") + (file.stem == "__init__")]
    is_installed = root.name.endswith("-packages")  # where its neighbours are other libraries
    files = [file]
    for file in files:
        for parts in _imported(file.read_bytes(), file.relative_to(root).parts[:-1]):
            place = root.joinpath(*parts)
            for found in (place.with_name(f"{place.name}.py"), place / "__init__.py"):
                if (parts[0] == top or not is_installed) and found not in files and found.is_file():
                    files.append(found)
    return files


@contextlib.contextmanager
def blamed(key: str, doing: str) -> Iterator[None]:
    """Turn an error in the user's code into a message that names its line."""
    try:
        yield
    except TpuflowError:
        raise
    except Exception as error:
        raise InputError(f"{key}: {explained(doing, error)}") from None


def explained(doing: str, error: Exception) -> str:
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not _INSIDE.search(f.filename)
    ]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{doing} fails{place} with {type(error).__name__}: {error!s:.1000}"


def import_module(name: str, key: str) -> ModuleType:
    _search_last(os.environ.get(CODE_PATH_VARIABLE, ""))
    _packages.update({name.partition(".")[0]} - {"tpuflow", "optax", "flax"})
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"{key}: there is no module {name!r}. Install it, or put it beside the settings file"
            + ("." if os.environ.get(CODE_PATH_VARIABLE) else " and load that.")
        ) from None


def import_file(path: str) -> ModuleType:
    name = f"tpuflow_user_{Path(path).stem}"
    if name in sys.modules and sys.modules[name].__file__ == path:
        return sys.modules[name]
    _search_last(str(Path(path).parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _module_of(reference: str, key: str) -> ModuleType:
    name = reference.partition(":")[0].removesuffix(".py")
    with blamed(key, f"importing {name}"):
        return import_module(name, key)


def _imported(source: bytes, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    with contextlib.suppress(SyntaxError, ValueError):  # of a compiled module
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (tuple(alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = package[: len(package) + 1 - node.level] if node.level else ()
                if module := (*start, *filter(None, (node.module or "").split("."))):
                    yield module
                    yield from ((*module, alias.name) for alias in node.names)


def _search_last(folder: str) -> None:
    # Last, so that a user's `random.py` cannot hide the standard library's.
    if folder and folder not in sys.path:
        sys.path.append(folder)

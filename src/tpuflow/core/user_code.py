"""Imports the code that settings name, as a module or as a file."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from tpuflow.core.errors import InputError

# The local runner names the settings file's folder here. In a pod, the code is in the image.
CODE_PATH_VARIABLE = "TPUFLOW_CODE_PATH"


def import_module(name: str, key: str) -> ModuleType:
    _search_last(os.environ.get(CODE_PATH_VARIABLE, ""))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"{key}: there is no module {name!r}. Install it, or put it beside the settings file."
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


def _search_last(folder: str) -> None:
    # Last, so that a user's `random.py` cannot hide the standard library's.
    if folder and folder not in sys.path:
        sys.path.append(folder)

"""Kubeflow pipelines that train, check and run Flax models on Cloud TPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from tpuflow.core.errors import InputError, TpuflowError

if TYPE_CHECKING:
    from tpuflow.backends.client import Client
    from tpuflow.backends.contract import RemoteRun, Schedule, Upload
    from tpuflow.backends.foreground import run
    from tpuflow.backends.in_process import LoadedModel, load_model

__version__ = "0.3.0"
__all__ = [
    "Client",
    "InputError",
    "LoadedModel",
    "RemoteRun",
    "Schedule",
    "TpuflowError",
    "Upload",
    "load_model",
    "run",
]
# Imported when asked for, because workers must not import KFP, nor the compiler JAX.
_HOMES = {
    "Client": "backends.client",
    "run": "backends.foreground",
    **dict.fromkeys(("RemoteRun", "Schedule", "Upload"), "backends.contract"),
    **dict.fromkeys(("LoadedModel", "load_model"), "backends.in_process"),
}


def __getattr__(name: str) -> Any:
    if name in ("components", "pipelines", "models"):
        return importlib.import_module(f"tpuflow.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tpuflow' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tpuflow.{_HOMES[name]}"), name)

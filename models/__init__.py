"""Flax models and the tasks they serve. They know nothing of files or pipelines."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpuflow.models.calling import call
    from tpuflow.models.contracts import ModelConfig, Signature
    from tpuflow.models.layers.logits import Logits
    from tpuflow.models.runtime import Runtime

__all__ = ["Logits", "ModelConfig", "Runtime", "Signature", "call"]
# Imported when asked for, because compiling a pipeline must not import JAX.
_HOMES = {"Logits": "layers.logits", "Runtime": "runtime", "call": "calling"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'contracts')}"), name)

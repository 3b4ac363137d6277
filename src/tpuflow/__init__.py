"""Kubeflow pipelines that train, check and run Flax models on Cloud TPUs."""

from typing import TYPE_CHECKING, Any

from tpuflow.core.errors import InputError, TpuflowError

if TYPE_CHECKING:
    from tpuflow.backends.client import Client

__version__ = "0.1.0"
__all__ = ["Client", "InputError", "TpuflowError"]


def __getattr__(name: str) -> Any:
    if name != "Client":
        raise AttributeError(f"module 'tpuflow' has no attribute {name!r}")
    from tpuflow.backends.client import Client  # here, because workers must not import KFP

    return Client

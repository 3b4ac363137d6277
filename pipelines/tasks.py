"""What every task needs beside its inputs."""

from collections.abc import Callable
from typing import Any

from tpuflow.components.library import STEPS, Components


def configured(components: Components) -> Components:
    """Return components whose tasks come ready for a cluster."""
    return Components(**{name: _configuring(getattr(components, name)) for name in STEPS})


def _configuring(component: Any) -> Callable[..., Any]:
    def make_task(**inputs: Any) -> Any:
        # KFP's cache cannot see the data behind a URI. Each step finds its own earlier work.
        return component(**inputs).set_caching_options(False)

    return make_task

"""The Argo workflow that a step on Kubeflow is a part of."""

from typing import Any

from tpuflow.config.targets import current_target
from tpuflow.core import progress
from tpuflow.core.errors import TpuflowError


def own_workflow(doubt: str) -> dict[str, Any]:
    """Empty elsewhere. `doubt` says what follows if it cannot be read."""
    if current_target() != "kubeflow":
        return {}
    from tpuflow.launch.kubernetes.cluster import Cluster

    try:
        return Cluster("").own_workflow() or {}
    except TpuflowError as error:
        progress.warn(f"{doubt}. {error}")
        return {}


def own_node() -> str:
    """Its name in that workflow."""
    from tpuflow.launch.kubernetes.cluster import Cluster

    notes = (Cluster("").own_pod() or {}).get("metadata", {}).get("annotations", {})
    return notes.get("workflows.argoproj.io/node-name", "")

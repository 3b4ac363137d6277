"""Users' names as labels and object names, which Kubernetes and Vertex both accept."""

import re

from tpuflow.core.manifests import fingerprint

NAME_LABEL, RUN_LABEL, JOB_LABEL = "tpuflow-name", "tpuflow-run", "tpuflow-job"
STORAGE_LABEL = "tpuflow-storage"


def label(text: str, limit: int = 63) -> str:
    """Keep text that is already fit. Other text gets a hash, so that no two share a label."""
    plain = re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")
    if plain == text and len(text) <= limit:
        return text
    return f"{plain[: limit - 9]}-{fingerprint(text)[:8]}".lstrip("-")


def run_labels(name: str, run_id: str) -> dict[str, str]:
    return {NAME_LABEL: label(name), RUN_LABEL: label(run_id)}


def model_labels(name: str, storage: str) -> dict[str, str]:
    """Staging and production may share a name, and must not cancel or replace each other."""
    return {NAME_LABEL: label(name), STORAGE_LABEL: fingerprint(storage)[:16]}


def child_labels(name: str, storage: str, run_id: str) -> dict[str, str]:
    return run_labels(name, run_id) | model_labels(name, storage)

"""Tells whether two runs have the same code, so that one may use what the other has computed."""

import hashlib
import importlib
import importlib.metadata
from pathlib import Path

from tpuflow.core import user_code
from tpuflow.core.settings import Settings

PACKAGES = ("tpuflow.core", "tpuflow.models", "tpuflow.components")
LIBRARIES = ("flax", "jax", "jaxlib", "optax")


def code_fingerprint() -> str:
    digest = hashlib.sha256(" ".join(map(importlib.metadata.version, LIBRARIES)).encode())
    for package in PACKAGES:
        for file in sorted(Path(importlib.import_module(package).__path__[0]).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def own_fingerprints(settings: Settings, trains: bool = True) -> dict[str, str]:
    """Those of the user's own code, by the setting that names it."""
    named = {
        "model.name": settings.model.name,
        "task": settings.task,
        "train.optimizer": settings.train.optimizer if trains else "",
    }
    return {k: user_code.fingerprint(n, k) for k, n in named.items() if user_code.is_reference(n)}

"""Tells whether two runs have the same code, so that one may use what the other has computed."""

import contextlib
import functools
import hashlib
import importlib.metadata
from pathlib import Path

import tpuflow
from tpuflow.config.settings import Settings
from tpuflow.core import user_code
from tpuflow.models.answer_metrics import asked, name_of

READERS = ("core", "config", "runs", "data")
# The others only hand a pipeline to a platform, or start its workers.
PACKAGES = (
    *READERS,
    *("parallel", "models", "engine", "checkpoints", "inference", "training"),
    *("planner", "preflight", "components"),
)
LIBRARIES = ("flax", "jax", "jaxlib", "optax")
READING_LIBRARIES = ("charset-normalizer", "jinja2", "numpy", "pillow", "pyarrow", "tokenizers")
READING_EXTRAS = ("gemmi", "openpyxl", "rdkit")


def code_fingerprint() -> str:
    return _fingerprint(PACKAGES, LIBRARIES)


def reader_fingerprint() -> str:
    """Of the code that prepares data, which need not be done again for a new model or JAX."""
    return _fingerprint(READERS, READING_LIBRARIES + READING_EXTRAS)


@functools.cache
def _fingerprint(packages: tuple[str, ...], libraries: tuple[str, ...]) -> str:
    digest = hashlib.sha256()
    for library in libraries:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            digest.update(importlib.metadata.version(library).encode())
    for package in packages:
        for file in sorted(Path(tpuflow.__path__[0], package).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def custom_fingerprints(settings: Settings, trains: bool = True) -> dict[str, str]:
    """Those of the user's own code, by the setting that names it."""
    named = {
        "model.name": settings.model.name,
        "task": settings.task,
        "train.optimizer": settings.train.optimizer if trains else "",
        "promote.metric": asked(settings).get(name_of(settings.promote.metric), "")
        if trains
        else "",
    }
    return {k: user_code.fingerprint(n, k) for k, n in named.items() if user_code.is_reference(n)}

"""The backends' own schemas. They belong to other projects, so they are read from outside."""

import os
import warnings
from pathlib import Path


def contract(pattern):
    """Look in the folder that TPUFLOW_CONTRACTS names."""
    folder = os.environ.get("TPUFLOW_CONTRACTS")
    found = next(Path(folder).glob(pattern), None) if folder else None
    if not found:
        warnings.warn(f"no {pattern} in TPUFLOW_CONTRACTS; a weaker check stands in", stacklevel=2)
    return found

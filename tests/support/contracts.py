"""The backends' own schemas. They belong to other projects, so they are read from outside."""

import os
import warnings
from pathlib import Path


def contract(pattern):
    """Look in TPUFLOW_CONTRACTS, or else in a `contracts` folder of the checkout's neighbours."""
    if folder := os.environ.get("TPUFLOW_CONTRACTS"):
        found = next(Path(folder).glob(pattern), None)
    else:
        found = next(Path(__file__).parents[3].glob(f"*/contracts/{pattern}"), None)
    if not found:
        warnings.warn(f"no {pattern} in TPUFLOW_CONTRACTS; a weaker check stands in", stacklevel=2)
    return found

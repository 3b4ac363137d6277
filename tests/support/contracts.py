"""The backends' own schemas. They belong to other projects, so they are read from outside."""

import os
import warnings
from pathlib import Path

FOLDER = Path(os.environ.get("TPUFLOW_CONTRACTS", Path(__file__).parents[3] / "shared/contracts"))


def contract(pattern):
    found = next(FOLDER.glob(pattern), None)
    if not found:
        warnings.warn(
            f"no {pattern} in TPUFLOW_CONTRACTS, so a weaker check stands in", stacklevel=2
        )
    return found

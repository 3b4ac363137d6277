"""Measures tpuflow and its peers in turn, and prints their ratios as a table.

python benchmarks/side_by_side [GROUP ...] [--rounds N] [--json]
"""

import argparse
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

from figures import Bench, table

from tpuflow.core.offline import offline_environment

# Each is a module with a function `measure`, which yields figures.
GROUPS = (
    "counted",
    "compiled",
    "training",
    "adapting",
    "stalls",
    "classifying",
    "generating",
    "rerun",
    "quantised",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="print every round's values")
    parser.add_argument(
        "--maxtext",
        type=Path,
        default=Path("build/maxtext"),
        help="MaxText's own environment, which is made if it is not there",
    )
    parser.add_argument("--torch-python", default=sys.executable, help="one that has transformers")
    asked = parser.parse_args()
    if unknown := set(asked.groups) - set(GROUPS):
        parser.error(f"there is no group {min(unknown)}; choose from {', '.join(GROUPS)}")
    os.environ.update(offline_environment(), JAX_PLATFORMS="cpu")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    figures = []
    for group in asked.groups or GROUPS:
        print(f"Measuring: {group}", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="tpuflow-bench-") as folder:
            bench = Bench(Path(folder), asked.rounds, asked.maxtext.absolute(), asked.torch_python)
            for figure in importlib.import_module(group).measure(bench):
                print(f"  {figure.name}: {figure.ratio_text()}", file=sys.stderr)
                figures.append(figure)
    print(json.dumps([figure._asdict() for figure in figures]) if asked.json else table(figures))


if __name__ == "__main__":
    main()

import ast
import re
import subprocess
import sys

from support import surface
from support.command import ROOT
from tpuflow.launch.worker import JOBS
from tpuflow.runs.job import WORKER_MODULE

# Each imports only those before it.
PACKAGES = [
    *("core", "config", "parallel", "models", "runs", "data", "engine", "checkpoints", "inference"),
    *(
        "training",
        "planner",
        "preflight",
        "serving",
        "launch",
        "components",
        "pipelines",
        "backends",
        "image",
    ),
    *("cli", "datasets"),
]
SOURCE = ROOT / "src/tpuflow"


def imported(file):
    """Also where a table names a module, to import it later."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, file
            yield from (f"{node.module}.{name.name}".split(".") for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name.split(".") for name in node.names)
        # A job's record holds the worker's command, which only that process imports.
        elif isinstance(node, ast.Constant) and node.value != WORKER_MODULE:
            yield from (n.split(".") for n in re.findall(r"^tpuflow\.\w+\.\w+", str(node.value)))


def test_imports_run_one_way():
    assert {file.parent.name for file in SOURCE.glob("*/__init__.py")} == set(PACKAGES)
    for rank, package in enumerate(PACKAGES):
        for file in (SOURCE / package).rglob("*.py"):
            named = {path[1] for path in imported(file) if path[0] == "tpuflow" and path[1:]}
            assert not named & set(PACKAGES[rank + 1 :]), file


def test_no_step_imports_from_another():
    files = list((ROOT / "components").glob("*/*.py"))
    steps = {file.parent.name for file in files}
    assert "train" in steps
    for file in files:
        named = {path[2] for path in imported(file) if path[:2] == ["tpuflow", "components"]}
        assert named & steps <= {file.parent.name}, file


def test_nothing_that_was_released_is_gone_and_nothing_new_is_unlisted():
    released, now = set(surface.RELEASED.read_text().splitlines()), surface.surface()
    assert not released - now
    assert not now - released, "If it is meant to be public, run python -m support.surface"


def test_a_worker_imports_no_kfp():
    modules = ", ".join(location.partition(":")[0] for location in JOBS.values())
    code = f"import sys, {modules}; assert 'jax' in sys.modules and 'kfp' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

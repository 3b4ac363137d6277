import re
import subprocess
import sys

from support import surface
from support.command import ROOT
from tpuflow.launch.worker import JOBS

LAYERS = ["core", "models", "components", "pipelines", "backends", "image", "cli"]


def folder_of(layer):
    return ROOT / layer if (ROOT / layer).exists() else ROOT / "src/tpuflow" / layer


def test_imports_run_one_way():
    for rank, layer in enumerate(LAYERS):
        files = list(folder_of(layer).rglob("*.py"))
        assert files
        for file in files:
            # Also where a table names a module, to import it later.
            named = re.findall(r'(?:from |import |")tpuflow(?:\.| import )(\w+)', file.read_text())
            allowed = {"models", "components"} if file.name == "code.py" else set()  # to hash them
            assert not set(named) & set(LAYERS[rank + 1 :]) - allowed, file


def test_nothing_that_was_released_is_gone_and_nothing_new_is_unlisted():
    released, now = set(surface.RELEASED.read_text().splitlines()), surface.surface()
    assert not released - now
    assert not now - released, "If it is meant to be public, run python -m support.surface"


def test_a_worker_imports_no_kfp():
    modules = ", ".join(location.partition(":")[0] for location in JOBS.values())
    code = f"import sys, {modules}; assert 'jax' in sys.modules and 'kfp' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

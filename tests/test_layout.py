import ast
import subprocess
import sys
import tomllib

from support.command import ROOT
from tpuflow.components.launch.worker import JOBS

LAYERS = ["core", "models", "components", "pipelines", "backends", "image", "cli"]


def folder_of(layer):
    return ROOT / layer if (ROOT / layer).exists() else ROOT / "src/tpuflow" / layer


def test_imports_run_one_way():
    for rank, layer in enumerate(LAYERS):
        files = list(folder_of(layer).rglob("*.py"))
        assert files
        for file in files:
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("tpuflow."):
                    assert node.module.split(".")[1] not in LAYERS[rank + 1 :], file


def test_a_worker_imports_no_kfp():
    modules = ", ".join(location.partition(":")[0] for location in JOBS.values())
    code = f"import sys, {modules}; assert 'jax' in sys.modules and 'kfp' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(["tpuflow", *file.parent.relative_to(folder.parent).parts])
        for folder in map(folder_of, [*LAYERS, "datasets"])
        for file in folder.rglob("*.py")
    }
    assert set(listed) == found | {"tpuflow"}

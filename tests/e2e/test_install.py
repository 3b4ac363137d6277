import json
import shutil
import site
import subprocess
import sys

import pytest

from support.command import ROOT

pytestmark = pytest.mark.full


def output_of(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_install_runs_outside_the_checkout(way, tmp_path):
    clone, venv, home = tmp_path / "clone", tmp_path / "my venv", tmp_path / "home"
    made = shutil.ignore_patterns(".*", "build", "*.egg-info", "compiled", "tpuflow-storage")
    shutil.copytree(ROOT, clone, ignore=made)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-C", clone)
    for command in (("init",), ("add", "."), ("commit", "-m", "All")):
        output_of(*git, *command)
    package = f"git+file://{clone}"
    if way == "wheel":
        output_of(sys.executable, "-m", "build", "--outdir", tmp_path, clone)
        [package] = tmp_path.glob("*.whl")
    output_of(sys.executable, "-m", "venv", venv)
    output_of(venv / "bin/python", "-m", "pip", "install", "--no-deps", package)
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    (home / "models").mkdir(parents=True)
    (home / "models/__init__.py").write_text("raise SystemExit('the wrong module')")
    shutil.copy(clone / "examples/digits.yaml", home)

    if way == "wheel":
        quick = ("run", "digits.yaml", "--set=train.steps=100", "--set=accelerator=cpu-1", "--json")
        result = json.loads(output_of(venv / "bin/tpuflow", *quick, cwd=home))
        assert result["metrics"]["accuracy"] > 0.9
    output_of(venv / "bin/python", "compile.py", cwd=clone)
    assert (clone / "compiled/vertex/train.yaml").exists()

import ast
import shutil
import subprocess
import sys

import pytest
import yaml

from support.command import ROOT, write_config
from support.data import write_photos


def run_example(folder, *arguments):
    script = shutil.copy(ROOT / "examples/own_pipeline.py", folder)
    command = [sys.executable, script, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_it_compiles_for_both_targets(photos, tmp_path):
    config = write_config(tmp_path, photos, "kubeflow.volumes.shared=/data")
    for target in ("kubeflow", "vertex"):
        run_example(tmp_path, config, target).check_returncode()
        spec, *platform = yaml.safe_load_all((tmp_path / f"{target}.yaml").read_text())
        assert str(platform).count("'pvcMount'") == (7 if target == "kubeflow" else 0)
        tasks = spec["root"]["dag"]["tasks"]
        assert tasks["enough-rows"]["dependentTasks"] == ["prepare"]
        assert "enough-rows" in tasks["plan"]["dependentTasks"]
        assert "plan" in tasks["train"]["dependentTasks"]


@pytest.mark.full
@pytest.mark.long
def test_it_runs_locally_and_gives_the_ui_its_metrics(photos, tmp_path):
    done = run_example(tmp_path, write_config(tmp_path, photos))
    assert done.returncode == 0, done.stdout + done.stderr
    assert ast.literal_eval(done.stdout.splitlines()[-1])["accuracy"] > 0.9
    assert "'confusionMatrix'" in done.stdout


@pytest.mark.full
@pytest.mark.long
def test_its_own_step_can_stop_the_run(tmp_path):
    done = run_example(tmp_path, write_config(tmp_path, write_photos(tmp_path / "few", 40)))
    assert done.returncode and "and 50 are needed" in done.stdout
    assert not list(tmp_path.glob("storage/runs/*/jobs"))

import subprocess
import sys

import pytest
import yaml
from kfp import components

from support.command import ROOT, result_of, sets, tpuflow
from tpuflow.components.library import STEPS


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.yaml")}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    command = [sys.executable, "-X", "importtime", ROOT / "compile.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return folder / "compiled", done.stderr


def test_no_arguments_write_everything_that_kfp_can_load(compiled):
    names = ["train", "predict", "sweep", "command", *(f"components/{step}" for step in STEPS)]
    expected = {f"{target}/{name}.yaml" for target in ("kubeflow", "vertex") for name in names}
    assert set(files_in(compiled[0])) == expected
    for name in expected:
        assert components.load_component_from_file(str(compiled[0] / name)).name
    assert "placeholder" in compiled[1]


def test_compiling_imports_no_jax(compiled):
    imported = {line.rpartition("|")[2].strip() for line in compiled[1].splitlines()}
    assert "kfp" in imported
    assert not imported & {"jax", "flax", "tensorflow_datasets"}


def test_the_same_bytes_twice(compiled, tmp_path):
    result_of("compile", "--out", tmp_path)
    assert files_in(tmp_path) == files_in(compiled[0])


def test_the_run_form_is_flat_with_the_files_values(tmp_path):
    options = ("--target", "vertex", "--image", "example.com/flow:1", "--out", tmp_path)
    result_of("compile", ROOT / "examples/digits.yaml", *options, *sets("storage=/data"))
    spec = yaml.safe_load((tmp_path / "vertex/train.yaml").read_text())
    fields = spec["root"]["inputDefinitions"]["parameters"]
    assert {name: field["defaultValue"] for name, field in fields.items()} == {
        "data_source": "tfds:tpuflow.datasets.digits:Digits",
        "model": "cnn",
        "accelerator": "cpu-8",
        "steps": 1000,
        "batch_size": 64,
        "learning_rate": 0.005,
        "seed": 0,
        "storage": "/data",
        "run_id": "",
        "overrides": "",
    }
    containers = [found["container"] for found in spec["deploymentSpec"]["executors"].values()]
    assert {container["image"] for container in containers} == {"example.com/flow:1"}
    assert "pip install" not in str(containers)
    kinds = {
        artifact["artifactType"]["schemaTitle"]
        for component in spec["components"].values()
        for artifact in component.get("outputDefinitions", {}).get("artifacts", {}).values()
    }
    assert {"system.Dataset", "system.Model", "system.Metrics"} <= kinds
    assert not (tmp_path / "kubeflow").exists()


def test_a_mistake_is_found_when_compiling(tmp_path):
    done = tpuflow("compile", "--out", tmp_path, *sets("accelerator=v9-8"))
    assert done.returncode == 2 and "accelerator" in done.stderr
    assert not files_in(tmp_path)


def test_a_steps_python_is_the_process_that_gets_the_signals(compiled, tmp_path):
    spec = yaml.safe_load((compiled[0] / "vertex/train.yaml").read_text())
    command = spec["deploymentSpec"]["executors"]["exec-train"]["container"]["command"]
    (tmp_path / "python3").write_text("#!/bin/sh\necho $$ $_KFP_RUNTIME")
    (tmp_path / "python3").chmod(0o700)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as step:
        assert step.stdout.read().split() == [str(step.pid), "true"]

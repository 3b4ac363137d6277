"""Steps and pipelines with their inputs as a real Kubeflow gives them."""

import inspect
import json
import shutil
import subprocess
import sys

import pyarrow.parquet
import pytest
from kfp import dsl
from kfp.dsl.executor import Executor

import tpuflow.components
from support.command import ROOT, write_config
from support.launcher import as_launched
from support.runs import settings_for, whole_run
from support.steps import attempt_compiled, attempt_pipeline, run_pipeline
from tpuflow.components.library import STEPS

ONE_TASK = "launch.prepare_tasks=1"


@pytest.mark.parametrize("name", STEPS)
def test_kfp_can_build_every_input_of_a_step(name, tmp_path):
    spec = getattr(tpuflow.components.load("flow:1"), name).component_spec
    exec(spec.implementation.container.command[-1], module := {})  # as the step's Python does
    kinds = {key: port.type for key, port in spec.inputs.items() if "@" in port.type}
    ports = {key: {"artifacts": [{"uri": f"/in/{key}"}]} for key in kinds}
    given = {"inputs": {"artifacts": ports}, "outputs": {"outputFile": str(tmp_path / "out")}}
    built = Executor(as_launched(given), module[name]).input_artifacts
    assert {key: f"{found.schema_title}@0.0.1" for key, found in built.items()} == kinds
    assert all(isinstance(found, dsl.Artifact) for found in built.values())
    assert set(spec.inputs) <= set(inspect.signature(module[name]).parameters)


@pytest.fixture
def in_a_pod(tmp_path):
    return {"KFP_POD_NAME": "step", "KUBECONFIG": str(tmp_path / "no-cluster")}


@pytest.fixture
def place(photos, tmp_path):
    return ("image=flow:1", f"kubeflow.volumes={{data: {photos}, work: {tmp_path}}}")


def predictions_of(uri):
    return pyarrow.parquet.read_table(uri).sort_by("id").to_pylist()


@pytest.mark.full
def test_a_sweep_and_then_predict_give_the_local_predictions(photos, tmp_path, place, in_a_pod):
    space = "sweep.space={train.learning_rate: [0.001]}"
    odd = shutil.copytree(photos / "red", tmp_path / "new a$$b$(HOME) {{x}} \N{ROCKET}")
    settings = settings_for(photos, tmp_path / "storage", *place, ONE_TASK, space)
    _, swept = run_pipeline(settings, "kubeflow", in_a_pod, tmp_path, pipeline="sweep")
    predict = settings.predict.model_copy(update={"source": str(odd)})
    settings = settings.model_copy(update={"predict": predict})
    _, summary = run_pipeline(settings, "kubeflow", in_a_pod, tmp_path, "two", pipeline="predict")

    local = settings_for(photos, tmp_path / "local", "train.learning_rate=0.001")
    local = whole_run(local.model_copy(update={"predict": predict}))
    assert swept["weights_sha256"] == local.weights_sha256
    assert predictions_of(summary["predictions"]) == predictions_of(local.predictions)
    assert summary["rows"]["predict"] == 40


@pytest.mark.full
def test_the_example_of_a_pipeline_of_ones_own(photos, tmp_path, place, in_a_pod):
    config = write_config(tmp_path, photos, *place)
    script = shutil.copy(ROOT / "examples/own_pipeline.py", tmp_path)
    subprocess.run([sys.executable, script, config, "kubeflow"], cwd=tmp_path, check=True)
    done = attempt_compiled(tmp_path / "kubeflow.yaml", in_a_pod)
    assert done.returncode == 0, done.stdout + done.stderr
    [metrics] = tmp_path.glob("checked-training*/evaluate/executor_output.json")
    [found] = json.loads(metrics.read_text())["artifacts"]["metrics"]["artifacts"]
    assert found["metadata"]["accuracy"] > 0.9


@pytest.mark.full
@pytest.mark.long
def test_a_refused_plan_can_still_be_read(tmp_path, place, in_a_pod):
    changes = ("accelerator=v5e-8", "max_cost_usd=1e-12", "data.length=16", "model.name=decoder")
    settings = settings_for("synthetic", tmp_path / "storage", *place, ONE_TASK, *changes)
    done = attempt_pipeline(settings, "kubeflow", in_a_pod, tmp_path)
    said = done.stdout.partition("The step plan failed.")[2]
    assert done.returncode and "max_cost_usd" in said and "Mend the cause" in said
    page = tmp_path / "storage/runs/one/plan.md"
    assert str(page) in said and "## Memory on v5e-8" in page.read_text()

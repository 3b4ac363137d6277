"""What holds for every built-in model, with no special case."""

import shutil

import pyarrow.parquet as pq
import pytest

import tpuflow
from support.command import logged_losses
from support.families import FAMILIES, family
from support.runs import prepared_run, settings_for, stop_at, train, whole_run
from tpuflow.checkpoints.pretrained.staging import spec_of
from tpuflow.models.catalogue import MODELS, TASKS
from tpuflow.planner.planner import make_plan

TESTED_ELSEWHERE = ("mlp", "cnn", "vit", "decoder", "bert contacts", "bert masked", "resnet")
SHORT = ("train.steps=6", "checkpoint.every_steps=6", "train.learning_rate=0.003")


def test_no_model_or_task_is_left_out():
    assert {name.split()[0] for name in FAMILIES} == set(MODELS)
    tasks = {name.partition(" ")[2] or MODELS[name].tasks[0] for name in FAMILIES}
    assert tasks | {"regress", "tag"} == set(TASKS)


@pytest.mark.full
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (n in TESTED_ELSEWHERE)) for n in FAMILIES]
)
def test_it_shards_resumes_exports_and_predicts(name, tmp_path):
    (source, changes), storage = family(name, tmp_path), tmp_path / "storage"
    changes += SHORT
    sharded = (*changes, "accelerator=cpu-8")
    _, unbroken = train(source, storage, *sharded, run_id="eight")
    train(source, storage, *changes, "data.validation_share=0.1", run_id="single")
    eight, single = logged_losses(storage, "eight"), logged_losses(storage, "single")
    assert len(eight) == 6 and eight == pytest.approx(single, rel=1e-4)

    stop_at(3, source, storage, *sharded)
    result = whole_run(settings_for(source, storage, *sharded))
    assert (result.resumed_from_step, result.weights_sha256) == (3, unbroken.weights_sha256)
    stored = pq.read_table(result.predictions)
    assert len(set(stored["id"].to_pylist())) == len(stored) == result.rows["test"] > 0

    # The model's folder is all that it takes, on another number of devices.
    moved = shutil.copytree(result.model, tmp_path / "moved")
    shutil.rmtree(storage)
    scores = name in ("decoder", "bert masked", "t5", "dlrm")
    model = tpuflow.load_model(moved, {"predict.output": "score" if scores else "auto"})
    again = {row["id"]: row for row in model.predict(source).to_pylist()}
    assert len(again) == sum(result.rows.values())
    for row in stored.to_pylist() if name != "bert masked" else ():  # its masks follow the packing
        assert again[row["id"]]["score"] == pytest.approx(row["score"], abs=1e-4)
        if name != "bert contacts":
            assert again[row["id"]]["prediction"] == pytest.approx(row["prediction"], abs=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_it_has_a_plan(name, tmp_path):
    source, changes = family(name, tmp_path)
    run, dataset = prepared_run(source, tmp_path / "storage", *changes, "accelerator=v5e-8")
    spec = spec_of(run, dataset.preprocessing)
    plan = make_plan(run.settings.model_copy(update={"accelerator": "h100-8"}), spec)
    assert plan.fits and plan.step_seconds > 0


@pytest.mark.compiler
@pytest.mark.parametrize("name", FAMILIES)
def test_the_tpu_compiler_builds_its_steps(name, tmp_path):
    source, changes = family(name, tmp_path)
    run, dataset = prepared_run(source, tmp_path / "storage", *changes, "accelerator=v5e-16")
    plan = make_plan(run.settings, spec_of(run, dataset.preprocessing))
    assert plan.confirmed and plan.fits, plan.refusal or plan.method
    assert [program.name for program in plan.programs] == ["validate", "evaluate", "predict"]

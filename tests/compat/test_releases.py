"""What users of an earlier release began or wrote goes on. Never change a release's files."""

import json
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import tpuflow
from support.command import ROOT, result_of, sets, write_config
from support.runs import settings_for, whole_run
from support.steps import attempt_compiled
from tpuflow.core import user_code

VIT = ROOT / "tests/releases/0.1.0/vit"
every_release = pytest.mark.parametrize(
    "release", sorted((ROOT / "tests/releases").iterdir()), ids=lambda path: path.name
)


@every_release
@pytest.mark.parametrize(
    "name", ["table", pytest.param("molecules", marks=[pytest.mark.full, pytest.mark.long])]
)
def test_a_run_that_it_left_unfinished_ends_as_it_would_have(release, name, tmp_path):
    folder = shutil.copytree(release / "unfinished", tmp_path / "moved")
    unbroken = json.loads((folder / "unbroken.json").read_text())[name]
    settings = settings_for(folder / f"{name}.csv", folder / "storage", *unbroken["changes"])
    summary = whole_run(settings, run_id=name)
    assert (summary.resumed_from_step, summary.steps["prepare"]) == (2, "reused")
    found = pq.read_table(summary.predictions).to_pydict()
    scores = dict(zip(found["id"], found["score"], strict=True))
    assert scores == pytest.approx(unbroken["scores"], abs=1e-5)
    # Its model is a champion like any other, for a run that reads the data in today's way.
    assert whole_run(settings, run_id="later").steps["prepare"] == "ran"


@pytest.mark.full
@pytest.mark.parametrize("name", ["adamw", pytest.param("lion", marks=pytest.mark.long)])
def test_a_vit_with_unstacked_layers_trains_on_with_its_optimizer(name, tmp_path):
    folder = shutil.copytree(VIT, tmp_path / "moved")
    unbroken = json.loads((folder / "unbroken.json").read_text())[name]
    changes = (*unbroken["changes"], "accelerator=cpu-2")
    summary = whole_run(settings_for(folder / "photos", folder / "storage", *changes), run_id=name)
    assert summary.resumed_from_step == 2
    found = pq.read_table(summary.predictions).to_pydict()
    scores = dict(zip(found["id"], found["score"], strict=True))
    assert scores == pytest.approx(unbroken["scores"], abs=1e-4)


@pytest.mark.full
def test_lora_with_its_base_in_each_checkpoint_scores_and_trains_on(tmp_path):
    folder = shutil.copytree(ROOT / "tests/releases/0.1.0/lora", tmp_path / "moved")
    unbroken, source = json.loads((folder / "unbroken.json").read_text()), folder / "sums.jsonl"
    summary = whole_run(
        settings_for(source, folder / "storage", *unbroken["changes"]), run_id="lora"
    )
    assert summary.resumed_from_step == 2
    stored = tpuflow.load_model(folder / "model", {"predict.output": "score"}).predict(source)
    for found in (stored, pq.read_table(summary.predictions)):
        scores = dict(zip(*found.select(["id", "score"]).to_pydict().values(), strict=True))
        assert {it: scores[it] for it in unbroken["scores"]} == pytest.approx(
            unbroken["scores"], 1e-4
        )


def test_a_vit_with_unstacked_layers_predicts_as_it_did():
    expected = json.loads((VIT / "unbroken.json").read_text())["adamw"]["scores"]
    found = tpuflow.load_model(VIT / "model").predict(VIT / "photos").to_pydict()
    scores = dict(zip(found["id"], found["score"], strict=True))
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["Plain", "Compact"])
def test_a_users_model_with_prefixed_weights_predicts_and_trains_on(name, tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/releases/0.1.0/custom", tmp_path / "moved")
    monkeypatch.setenv(user_code.CODE_PATH_VARIABLE, str(folder))
    unbroken = json.loads((folder / "unbroken.json").read_text())[name]
    summary = whole_run(settings_for(folder / "rows.csv", folder / name, *unbroken["changes"]))
    assert summary.resumed_from_step == 2
    stored = tpuflow.load_model(folder / f"{name}-model").predict(folder / "rows.csv")
    for found in (stored.to_pydict(), pq.read_table(summary.predictions).to_pydict()):
        scores = {
            k: v
            for k, v in zip(found["id"], found["score"], strict=True)
            if k in unbroken["scores"]
        }
        assert scores == pytest.approx(unbroken["scores"], abs=1e-5)


@every_release
def test_the_code_in_its_manual_runs(release, tmp_path, monkeypatch):
    monkeypatch.setenv(user_code.CODE_PATH_VARIABLE, str(release))
    own = ("model.name=own_code:Net", "task=own_code:Huber", "train.optimizer=own_code:nesterov")
    quick = ("train.steps=60", "train.learning_rate=0.05", "checkpoint.every_steps=60")
    summary = whole_run(settings_for("own_code:Orders", tmp_path, *own, *quick))
    assert summary.rows["test"] == 60 and summary.metrics["r2"] > 0.9
    assert "within_five" in summary.metrics


@every_release
@pytest.mark.full
def test_its_starter_project_runs_and_is_rehearsed(release, tmp_path):
    config = shutil.copytree(release / "project", tmp_path / "project") / "settings.yaml"
    summary = result_of("run", config, "--rehearse", *sets("accelerator=v5e-4", "train.steps=100"))
    assert summary["metrics"]["accuracy"] > 0.8 and not summary["promoted"]
    assert not list(tmp_path.glob("project/*/models"))


@every_release
@pytest.mark.full
def test_its_example_of_a_pipeline_of_ones_own_runs(release, photos, tmp_path):
    script = shutil.copy(release / "own_pipeline.py", tmp_path)
    line = [sys.executable, script, write_config(tmp_path, photos), "kubeflow"]
    subprocess.run(line, cwd=tmp_path, check=True)
    done = attempt_compiled(tmp_path / "kubeflow.yaml", {})
    assert done.returncode == 0 and "'accuracy'" in done.stdout, done.stdout + done.stderr

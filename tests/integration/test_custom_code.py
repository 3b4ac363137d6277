"""The user's own model, task, optimizer and source."""

import functools
import importlib
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from sklearn.metrics import mean_pinball_loss

import tpuflow
from support import own
from support.command import logged_losses, result_of, sets
from support.command import tpuflow as command
from support.data import write_csv
from support.runs import mesh_of, prepared_run, settings_for, stop_at, train, whole_run
from tpuflow.checkpoints.catalogue import checkpoints
from tpuflow.checkpoints.loading import load_model
from tpuflow.checkpoints.pretrained.staging import spec_of
from tpuflow.core import user_code
from tpuflow.core.errors import InputError
from tpuflow.engine.network import Network
from tpuflow.training import train_step

SHORT = ("train.steps=6", "checkpoint.every_steps=6")
MINE = """
from flax import nnx
import helper
class Net(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.a = nnx.Linear(inputs, helper.WIDTH, rngs=rngs)
        self.b = nnx.Linear(helper.WIDTH, outputs, rngs=rngs)
    def __call__(self, x):
        return self.b(self.a(x.reshape(len(x), -1)))
"""


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("LinenNet", "support.own:momentum"),
        pytest.param("Net", "optax:adafactor", marks=pytest.mark.long),
    ],
)
@pytest.mark.full
def test_a_plain_module_is_sharded_and_resumes_with_all_its_state(
    photos, tmp_path, name, optimizer
):
    changes = (f"model.name=support.own:{name}", "model.options.widths=[64]", *SHORT)
    changes += (f"train.optimizer={optimizer}",)
    train(photos, tmp_path, *changes, run_id="single")
    run, unbroken = train(photos, tmp_path, *changes, "accelerator=cpu-8", run_id="eight")
    assert logged_losses(tmp_path, "eight") == pytest.approx(
        logged_losses(tmp_path, "single"), 1e-4
    )
    stop_at(3, photos, tmp_path, *changes, "accelerator=cpu-8")
    assert (
        train(photos, tmp_path, *changes, "accelerator=cpu-8")[1].weights_sha256
        == unbroken.weights_sha256
    )

    network, weights = load_model(checkpoints(run)[-1].model(run), mesh_of(run.settings), "float32")
    largest = max(weights.values(), key=lambda array: array.size)
    assert (
        largest.shape == (192, 64) and largest.addressable_shards[0].data.size == largest.size / 8
    )
    [mean] = (array for key, array in weights.items() if key.endswith("mean"))
    assert np.abs(mean).max() > 0.01
    rows = np.random.default_rng(0).normal(size=(8, 8, 8, 3)).astype("f4")
    call = functools.partial(jax.jit(lambda w, rows, key=None: network.bind(w, key)(rows)), weights)
    np.testing.assert_allclose(call(rows)[:1], call(rows[:1]), atol=1e-5)
    assert np.abs(call(rows, jax.random.key(1)) - call(rows, jax.random.key(2))).max() > 0.01


def test_an_optimizers_state_lies_like_the_weights(photos, tmp_path):
    changes = ("accelerator=cpu-8", "train.optimizer=optax:lion", "model.name=vit")
    run, dataset = prepared_run(photos, tmp_path, *changes, "model.options.depth=1")
    settings, spec = run.settings.train, spec_of(run, dataset.preprocessing)
    network = Network(spec, mesh_of(run.settings), "float32")
    state = train_step.state_shapes(network, settings)["optimizer"]
    assert all(
        state[f"state.0.mu.{n}"].sharding == network.shapes[n].sharding for n in network.trainable
    )


def test_a_task_trains_on_its_own_loss_and_is_judged_by_its_own_metric(tmp_path):
    draw = np.random.default_rng(0)
    rows = [{"x": x, "label": 1000 + 100 * x + 50 * draw.normal()} for x in draw.random(2000)]
    changes = ("task=support.own:Pinball", "model.name=support.own:Net", "train.steps=150")
    changes += ("train.learning_rate=0.02", "train.batch_size=128", "checkpoint.every_steps=150")
    result = whole_run(settings_for(write_csv(tmp_path / "a.csv", rows), tmp_path, *changes))
    found = pq.read_table(result.predictions).to_pydict()
    theirs = mean_pinball_loss(found["label"], found["prediction"], alpha=0.9)
    assert result.metrics["loss"] == pytest.approx(theirs, 1e-4)
    assert 0.8 < result.metrics["covered"] < 0.99 and result.reason.startswith("covered")
    model = tpuflow.load_model(result.model, {"predict.output": "embedding"})
    assert len(model.predict(rows[:1])["prediction"][0]) == 32


def test_a_source_is_read_once_for_each_version_of_a_part(tmp_path, monkeypatch):
    monkeypatch.setattr(own.Squares, "reads", [])
    _, dataset = prepared_run("support.own:Squares", tmp_path)
    assert (dataset.rows("test"), dataset.preprocessing.classes) == (60, ("dark", "light"))
    assert dataset.preprocessing.row.inputs["image"].shape == (8, 8, 3)
    monkeypatch.setattr(own.Squares, "versions", {"train": 2, "test": 1})
    _, dataset = prepared_run("support.own:Squares", tmp_path, run_id="two")
    assert (dataset.rows("train") + dataset.rows("validation"), dataset.rows("test")) == (120, 60)
    assert sorted(own.Squares.reads) == ["test", "train", "train"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("model.name=support.own:Nett", "has no 'Nett'. Did you mean 'Net'"),
        ("model.name=nowhere:Net", "no module 'nowhere'"),
        ("model.name=os:system model.options.command=true", "is no Flax module"),
        ("model.name=support.own:Net model.options.width=3", "width: .* Did you mean 'widths'"),
        ("model.name=support.own:Fixed", r"returns an array \(3, 10\) .* needs \(3, 3\)"),
        ("model.name=support.own:Unflattened", r"\(3, 8, 8, 3\) fails \(own.py, line \d+\)"),
        ("model.name=support.own:LinenNet predict.output=embedding", "no method `embedding`"),
        ("task=support.own:Averaged", "one number for each row"),
        ("task=support.own:Net", "is no task"),
        ("task=support.own:Pinball promote.metric=coverd", "Did you mean 'covered'"),
        ("train.optimizer=lion", "optax:lion"),
        ("train.optimizer=builtins:str", "calling builtins:str fails|returns a str"),
        ("train.optimizer=optax:lbfgs", "a step of optax:lbfgs fails"),
        ("data.source=support.own:Net", "is no source"),
    ],
)
def test_a_mistake_is_named_before_training(photos, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        prepared_run(photos, tmp_path, *changes.split())


@pytest.mark.full
def test_changed_code_trains_anew_and_cannot_take_weights_that_do_not_fit(
    photos, tmp_path, monkeypatch
):
    def write(width):
        (tmp_path / "helper.py").write_text(f"WIDTH = {width}")
        for name in ("helper", "mine"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()

    monkeypatch.setenv(user_code.CODE_PATH_VARIABLE, str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(MINE)
    settings = settings_for(photos, tmp_path / "storage", "model.name=mine:Net", *SHORT)
    write(8)
    first = whole_run(settings)
    assert whole_run(settings, run_id="same").steps["train"] == "reused"
    write(16)
    second = whole_run(settings, run_id="wider")
    assert second.steps["train"] == "ran"
    assert f"the champion's {first.metrics['accuracy']:.6g}" in second.reason
    with pytest.raises(InputError, match="other weights than the run one"):
        whole_run(settings)
    with pytest.raises(InputError, match="other weights than the stored model"):
        tpuflow.load_model(first.model)


NOISY = """
from tpuflow.models import call
class Noisy:
    def forward(self, models, batch, keys):
        return call(models["model"], batch).sum(-1)
    def loss(self, outputs, labels):
        return {} * outputs**2
    def predict(self, models, batch, keys):
        return {} * self.forward(models, batch, keys)
"""


@pytest.mark.full
def test_a_changed_task_cannot_change_what_a_stored_model_predicts(photos, tmp_path, monkeypatch):
    def write(*factors):
        (tmp_path / "noisy.py").write_text(NOISY.format(*factors))
        monkeypatch.delitem(sys.modules, "noisy", raising=False)
        importlib.invalidate_caches()

    monkeypatch.setenv(user_code.CODE_PATH_VARIABLE, str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(1, 1)
    changes = "task=noisy:Noisy", "model.options={width: 4, depth: 1}", *SHORT
    uri = whole_run(settings_for(photos, tmp_path / "storage", *changes)).model
    before = tpuflow.load_model(uri).predict(photos)
    write(20, 1)
    assert tpuflow.load_model(uri).predict(photos) == before
    write(1, 1.05)
    with pytest.raises(InputError, match="the code of noisy:Noisy has changed"):
        tpuflow.load_model(uri)


def test_complex_weights_are_refused_before_training(photos, tmp_path, monkeypatch):
    monkeypatch.setenv(user_code.CODE_PATH_VARIABLE, str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    code = MINE.replace("import helper", "").replace("helper.WIDTH,", "2,")
    (tmp_path / "wavy.py").write_text(code.replace("inputs, 2,", "inputs, 2, param_dtype='c8',"))
    with pytest.raises(InputError, match=r"a\.bias of wavy:Net is complex"):
        prepared_run(photos, tmp_path / "storage", "model.name=wavy:Net")


@pytest.mark.full
@pytest.mark.long
def test_the_starter_project_trains_on_two_hosts_resumes_and_compiles(tmp_path):
    project = tmp_path / "my första model"
    assert len(result_of("init", project)["files"]) == 5
    again = command("init", project)
    assert again.returncode == 2 and "is there already" in again.stderr
    assert len((project / "model.py").read_text().splitlines()) < 30
    config = project / "settings.yaml"
    result_of("run", config, "--run-id=a", *sets("train.steps=100"), cwd="/")
    resumed = result_of("run", config, "--run-id=a", cwd="/")
    assert resumed["resumed_from_step"] == 100 and resumed["metrics"]["accuracy"] > 0.9
    for path in result_of("compile", config, "--out", tmp_path)["pipelines"]:
        if path.endswith("train.yaml"):
            with open(path) as file:
                assert "model:Net" in json.dumps(
                    next(yaml.safe_load_all(file))["root"]["inputDefinitions"]
                )


@pytest.mark.full
@pytest.mark.long
def test_the_starter_projects_own_test_passes(tmp_path):
    result_of("init", cwd=tmp_path)
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, check=True)


def test_a_source_that_two_runs_read_at_once_or_whose_rows_are_removed_stays_whole(tmp_path):
    def rows(run_id, *changes):
        dataset = prepared_run("support.own:Squares", tmp_path, *changes, run_id=run_id)[1]
        return sum(map(dataset.rows, dataset.splits))

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(rows, "ab")
    shutil.rmtree(tmp_path / "fetched")
    assert first == second == rows("c", "data.image_size=4") == 120

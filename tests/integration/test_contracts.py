"""A user's model gets what a built-in one does, and its results are those of plain Flax."""

import importlib
import shutil
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from sklearn.metrics import roc_auc_score

import tpuflow
from support import own, plain_flax, programs
from support.command import logged_losses
from support.data import customers, write_csv
from support.families import family, reviews
from support.language import sums, write_jsonl
from support.runs import (
    LEARNER,
    changed,
    mesh_of,
    prepared_run,
    rows_of,
    settings_for,
    train,
    whole_run,
)
from tpuflow.checkpoints.loading import load_model
from tpuflow.checkpoints.pretrained.loading import starting_weights
from tpuflow.checkpoints.pretrained.staging import spec_of
from tpuflow.core import user_code
from tpuflow.core.errors import InputError
from tpuflow.engine.network import Network
from tpuflow.models.blocks import block_of
from tpuflow.preflight.orders import unseen_order
from tpuflow.preflight.resolution import resolve
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.metrics_log import read_metrics
from tpuflow.runs.registry import open_model

HERE = "support.plain_flax"
SHORT = ("train.steps=4", "checkpoint.every_steps=4")


def network_of(run, dataset):
    spec, settings = spec_of(run, dataset.preprocessing), run.settings
    return Network(spec, mesh_of(settings), "float32", settings.train.remat.replace("auto", "none"))


def weights_in(result):
    model = open_model(result.model)
    return jax.device_get(load_model(model, mesh_of(settings_for("", "")), "float32")[1])


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "up"),
    [
        ("Deep", "blocks.0.up"),
        pytest.param("LinenDeep", "params.LinenBlock_0.up", marks=pytest.mark.long),
    ],
)
def test_axis_names_split_its_layers_and_remat_saves_memory(photos, tmp_path, name, up):
    changes = (f"model.name={HERE}:{name}", *SHORT)
    split = ("accelerator=cpu-8", "train.mesh.tensor=2", "train.remat=full")
    train(photos, tmp_path, *changes, run_id="plain")
    train(photos, tmp_path, *changes, *split, run_id="split")
    assert logged_losses(tmp_path, "split") == pytest.approx(logged_losses(tmp_path, "plain"), 1e-4)
    run, dataset = prepared_run(photos, tmp_path, *changes, *split, "train.batch_size=4096")
    assert tuple(network_of(run, dataset).shapes[f"{up}.kernel"].sharding.spec) == (
        "fsdp",
        "tensor",
    )

    def temporaries(remat):
        network = network_of(changed(run, f"train.remat={remat}"), dataset)
        # XLA's CPU backend undoes remat, so this counts what JAX keeps for the backward pass.
        task, key = network.task, jax.random.key(0)

        def loss(weights):
            batch = task.for_training(task.example(64), key)
            return task.losses(task.outputs(network.bind(weights, key), batch), batch)[0]["loss"]

        kept = jax.eval_shape(lambda weights: jax.vjp(loss, weights)[1], network.shapes)
        return sum(like.size for like in jax.tree.leaves(kept))

    assert temporaries("full") < temporaries("none") / 10
    # With so many rows, one gathered activation would be larger than all the weights.
    settings = changed(run, "accelerator=v5e-8", "train.mesh.tensor=1").settings
    counts = programs.counted("train", settings, spec_of(run, dataset.preprocessing))
    weights = sum(like.size for like in network_of(run, dataset).shapes.values())
    assert 0 < counts["all-gather"] < 3 * 4 * weights


def test_the_repeated_block_is_found():
    def named(layers):
        paths = {tuple(path.split(".")): found for path, found in layers.items()}
        sizes = {(*path, "kernel"): size for path, (_, size) in paths.items() if size}
        return block_of({path: name for path, (name, _) in paths.items()}, sizes)

    def stack(count):
        layers = {"embed": ("Embed", 900), "body": ("Encoder", 0), "body.norm": ("Norm", 1)}
        for n in range(count):
            layers |= {f"body.{n}": ("Block", 0), f"body.{n}.qkv": ("Dense", 40)}
            layers |= {f"body.{n}.mlp": ("Mlp", 0), f"body.{n}.mlp.up": ("Dense", 80)}
        return layers

    assert named(stack(4)) == named(stack(1)) == "Block"
    assert named({"a": ("Dense", 5), "b": ("Dense", 5)}) == ""


@pytest.mark.full
@pytest.mark.long
def test_a_subclass_of_a_built_in_model_trains_and_generates_as_that_does(tmp_path):
    source, changes = family("decoder", tmp_path)
    changes += (*SHORT, "task=language")
    found = []
    for run_id, name in {"a": "decoder", "b": f"{HERE}:MyDecoder"}.items():
        settings = settings_for(source, tmp_path / run_id, *changes, f"model.name={name}")
        result = whole_run(settings, run_id=run_id)
        model = tpuflow.load_model(result.model, {"predict.max_new_tokens": 4})
        found.append((result.weights_sha256, model.predict(["1+1="])["token_ids"]))
    assert found[0] == found[1]


def test_a_language_model_has_its_own_loss_for_each_token_and_logs_a_metric(tmp_path):
    changes = (f"model.name={HERE}:Bigram", f"task={HERE}:Smoothed", "data.length=32", *SHORT)
    source = write_jsonl(tmp_path / "a.jsonl", sums(200))
    changes += ("train.accumulation=2",)
    result = whole_run(settings_for(source, tmp_path, *changes))
    run, dataset = prepared_run(source, tmp_path, *changes)
    planes = network_of(run, dataset).task.encode(rows_of(run, dataset, "test"))["input.text"]
    tokens, targets = (planes[:, plane][planes[:, 1] >= 0] for plane in (0, 1))
    logs = np.array(jax.nn.log_softmax(weights_in(result)["embed.embedding"]))[tokens]
    nll = -logs[np.arange(len(tokens)), targets].mean()
    assert result.metrics["nll"] == pytest.approx(nll, 1e-5)
    assert result.metrics["loss"] == pytest.approx(0.9 * nll - 0.1 * logs.mean(), 1e-5)
    assert all(line["train/nll"] == pytest.approx(nll, 0.05) for line in read_metrics(run))


def test_a_model_of_text_is_judged_by_a_metric_that_does_not_add_up(tmp_path):
    source = write_csv(tmp_path / "a.csv", reviews(400))
    changes = (f"model.name={HERE}:Bag", f"task={HERE}:Ranked", "data.length=16", *SHORT)
    result = whole_run(settings_for(source, tmp_path, *changes))
    rows = pq.read_table(result.predictions).to_pylist()
    sad = [row["score"] if row["prediction"] == "sad" else 1 - row["score"] for row in rows]
    expected = roc_auc_score([row["label"] == "sad" for row in rows], sad)
    assert 0 < expected < 1 and result.metrics["auc"] == pytest.approx(expected, abs=0.005)


def test_a_processor_is_fitted_on_train_and_serves_rows_in_memory(tmp_path):
    changes = (f"model.name={HERE}:Forecaster", f"task={HERE}:Forecast", *SHORT)
    changes += ("data.validation_share=0",)
    result = whole_run(settings_for(f"{HERE}:Readings", tmp_path, *changes))
    every, weights = np.array(list(map(plain_flax.series, range(230)))), weights_in(result)
    past = (every[200:, :4] - every[:200, :4].mean((0, 1))).reshape(30, -1)
    expected = past @ weights["layer.kernel"] + weights["layer.bias"]
    found = pq.read_table(result.predictions).to_pydict()
    assert found["id"] == [f"test:{number}" for number in range(1, 31)]
    np.testing.assert_allclose(found["prediction"], expected, atol=1e-3)
    assert result.metrics["loss"] == pytest.approx(abs(expected - every[200:, 4:, 0]).mean(), 1e-3)
    rows = [{"series": every[200, :4]}, {"series": every[200, :3]}, {"serie": [1]}]
    good, short, misnamed = tpuflow.load_model(result.model).predict(rows).to_pylist()
    np.testing.assert_allclose(good["prediction"], expected[0], atol=1e-3)
    assert "the shape (3, 2)" in short["error"] and short["prediction"] is None
    assert "plain_flax.py, line" in misnamed["error"] and "KeyError" in misnamed["error"]


def test_an_autoencoder_reads_no_label_and_gives_each_row_its_loss(tmp_path):
    rows = [row | {"label": row.pop("plan")} for row in customers(200)]
    changes = (f"model.name={HERE}:Autoencoder", f"task={HERE}:Reconstruct", *SHORT)
    result = whole_run(settings_for(write_csv(tmp_path / "a.csv", rows), tmp_path, *changes))
    inputs = open_model(result.model).spec.preprocessing.row.inputs.values()
    assert "label" not in {name for column in inputs for name in column.names}
    found = pq.read_table(result.predictions).to_pydict()
    assert np.mean(found["prediction"]) == pytest.approx(result.metrics["loss"], 1e-5)
    assert set(found["label"]) == {row["label"] for row in rows}


def test_a_row_for_which_the_model_gives_nan_has_an_error_and_no_class(tmp_path):
    source = write_csv(tmp_path / "a.csv", [{"code": n, "label": n % 2} for n in range(100)])
    result = whole_run(settings_for(source, tmp_path, f"model.name={HERE}:Lookup", *SHORT))
    known, new = tpuflow.load_model(result.model).predict([{"code": 5}, {"code": 500}]).to_pylist()
    assert known["prediction"] in ("0", "1") and not known["error"]
    assert (new["prediction"], new["error"]) == (None, "the model gives NaN for it")


@pytest.mark.full
def test_a_task_calls_a_teacher_and_the_starting_model_and_neither_changes(tmp_path):
    source = write_csv(tmp_path / "a.csv", customers(300))

    def run(name, *changes):
        changes += ("data.validation_share=0",)  # so that scores are not calibrated
        settings = settings_for(source, tmp_path, "data.label=plan", f"name={name}", *changes)
        result = whole_run(settings, run_id=name)
        return result, np.array(pq.read_table(result.predictions)["score"])

    teacher, taught = run("teacher", *LEARNER)
    shutil.copytree(teacher.model, tmp_path / "teacher")
    first, started = run("first", "model.name=support.own:LinenNet", *SHORT)
    changes = (f"model.init_from={first.model}", "model.name=", f"task={HERE}:Distill", *SHORT)
    changes += ("train.learning_rate=0.01", "accelerator=cpu-2", "train.accumulation=2")
    student, learnt = run("student", *changes)
    assert student.metrics["from_teacher"] == pytest.approx(abs(learnt - taught).mean(), 1e-3)
    assert student.metrics["from_start"] == pytest.approx(abs(learnt - started).mean(), 1e-3)
    assert student.metrics["from_start"] > 0.001 and student.baseline["from_start"] == 0
    with pytest.raises(InputError, match="frozen model teacher was trained with other"):
        run("other", *changes[1:], "model.name=mlp", "data.test_share=0.3")
    wider = ("data.test_share=0.2", "data.validation_share=0")  # with rows that it was taught
    order = unseen_order(
        resolve(
            settings_for(
                source, tmp_path, *changes[1:], "model.name=mlp", "data.label=plan", *wider
            ),
            "train",
            "wider",
        )
    )[0]
    assert Dataset.read(order.uri).rows("test") == teacher.rows["test"]
    shutil.rmtree(tmp_path / "teacher")
    assert len(tpuflow.load_model(student.model).predict(source)) == 300


PROCESSED = """
from flax import nnx
SCALE = {scale}
def scaled(value):
    return SCALE * float(value)
class Scaled:
    def encode(self, row):
        return {{"x": [scaled(row["x"])]}}
class Net(nnx.Module):
    processor = Scaled
    def __init__(self, outputs, rngs):
        self.layer = nnx.Linear(1, outputs, rngs=rngs)
    def __call__(self, x):
        return self.layer(x)  # {remark}
"""


def test_a_model_is_refused_only_if_its_processors_code_has_changed(tmp_path, monkeypatch):
    def write(**fields):
        (tmp_path / "processed.py").write_text(PROCESSED.format(**fields))
        monkeypatch.delitem(sys.modules, "processed", raising=False)
        importlib.invalidate_caches()

    monkeypatch.setenv(user_code.CODE_PATH_VARIABLE, str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = write_csv(tmp_path / "a.csv", [{"x": n / 99, "label": n % 2} for n in range(99)])
    write(scale=1, remark="")
    model = whole_run(settings_for(source, tmp_path, "model.name=processed:Net", *SHORT)).model
    before = tpuflow.load_model(model).predict(source)
    write(scale=1, remark="an edit elsewhere")
    assert tpuflow.load_model(model).predict(source) == before
    write(scale=10, remark="")
    with pytest.raises(InputError, match="the code of processed:Scaled has changed"):
        tpuflow.load_model(model).predict(source)


def test_a_source_may_give_arrow_batches(tmp_path, monkeypatch):
    rows = customers(120)

    def mixed(self, part):
        yield from rows[:10]
        yield pa.RecordBatch.from_pylist(rows[10:60])
        yield pa.Table.from_pylist(rows[60:])

    monkeypatch.setattr(own.Squares, "versions", {"all": 1})
    monkeypatch.setattr(own.Squares, "rows", mixed)
    run, dataset = prepared_run("support.own:Squares", tmp_path, "data.label=plan")
    found = pa.concat_tables(rows_of(run, dataset, split) for split in dataset.splits).to_pydict()
    expected = {f"all:{number}": row["plan"] for number, row in enumerate(rows, 1)}
    assert dict(zip(found["id"], found["label"], strict=True)) == expected


IMAGES = np.random.default_rng(0).normal(size=(8, 8, 8, 3)).astype("f4")


def saved_by_linen(folder, classes):
    """As a TrainState with its optimizer, by a CheckpointManager."""
    module = plain_flax.LinenDeep(classes)
    made = jax.jit(module.init, static_argnums=2)(jax.random.key(7), IMAGES, False)
    made["batch_stats"] = jax.tree.map(lambda it: it + 0.5, made["batch_stats"])
    state = TrainState.create(apply_fn=None, params=made["params"], tx=optax.adam(1))
    with ocp.CheckpointManager(folder) as manager:
        tree = {"state": state, "batch_stats": made["batch_stats"]}
        manager.save(5, args=ocp.args.StandardSave(tree))
    return folder / "5", module.apply(nn.meta.unbox(made), IMAGES, False)


def saved_by_nnx(folder, classes):
    module = own.Net(192, classes, nnx.Rngs(7))
    module.norm.mean[...] += 0.5
    module.scale = nnx.data(module.scale)
    with ocp.StandardCheckpointer() as saver:
        saver.save(folder, nnx.state(module))
    module.eval()
    return folder, module(jnp.asarray(IMAGES), None)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "save"), [(f"{HERE}:LinenDeep", saved_by_linen), ("support.own:Net", saved_by_nnx)]
)
def test_it_starts_from_a_plain_orbax_checkpoint(photos, tmp_path, name, save):
    def start(folder, *changes):
        changes += (f"model.name={name}", f"model.init_from={folder}", "accelerator=cpu-4")
        run, dataset = prepared_run(photos, tmp_path / "storage", *changes)
        return (network := network_of(run, dataset)), starting_weights(run, network)

    folder, expected = save(tmp_path / "same", 3)
    network, weights = start(folder)
    np.testing.assert_allclose(
        jax.jit(lambda w: network.bind(w)(IMAGES))(weights), expected, atol=1e-4
    )
    assert all(weights[n].sharding == like.sharding for n, like in network.shapes.items())
    other = save(tmp_path / "other", 5)[0]
    if save is saved_by_linen:
        assert start(other)[1]["params.head.kernel"].shape == (32, 3)
        with pytest.raises(InputError, match="Add one of 5 to the path"):
            start(folder.parent)
    else:
        with pytest.raises(InputError, match=r"last.bias has the shape \(5,\)"):
            start(other)
    with pytest.raises(InputError, match=r"it has no .* Name a checkpoint of this model"):
        prepared_run(photos, tmp_path, "model.name=cnn", f"model.init_from={folder}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("Deep model.options.axes=[x,y]", "has the axis 'y'. Use one of"),
        ("Autoencoder task={}:Coupled train.accumulation=2", "microbatches would change it"),
        ("Autoencoder task={}:Coupled", "so it is no prediction"),
        ("Forecaster task=language", "need the processors"),
        ("Bigram task=language predict.source=synthetic", "needs the methods `prefill`"),
        ("Curious task=language", "asks for `mood`, and the task offers batch, tokens"),
        ("Bigram task=language model.options.max_length=8", "more than the 8 tokens"),
        ("Deep model.options.max_length=8", "does not take it"),
    ],
)
def test_a_mistake_is_named_before_training(photos, tmp_path, changes, message):
    name, *rest = changes.format(HERE).split()
    source, more = ("synthetic", ["data.length=16"]) if "language" in changes else (photos, [])
    with pytest.raises(InputError, match=message):
        prepared_run(source, tmp_path, f"model.name={HERE}:{name}", *rest, *more)

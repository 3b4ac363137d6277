import os
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import softmax
from sklearn import metrics

from support.runs import changed, mesh_of, prepared_run, rows_of, train
from tpuflow.checkpoints.catalogue import checkpoints
from tpuflow.checkpoints.loading import load_model
from tpuflow.core.mixing import permutation
from tpuflow.core.schema import Column, Preprocessing, Schema
from tpuflow.data.blocks import Blocks
from tpuflow.inference import units
from tpuflow.inference.evaluator import Evaluator
from tpuflow.inference.predict_job import predict_rows
from tpuflow.models.tasks.classify import Classify

CHANGES = ("accelerator=cpu-8", "train.steps=1", "train.learning_rate=1e-4")


@pytest.fixture(scope="module")
def barely_trained(photos, tmp_path_factory):
    """A model that still makes mistakes, with its logits for each train row, one at a time."""
    storage = tmp_path_factory.mktemp("storage")
    train(photos, storage, *CHANGES)
    run, dataset = prepared_run(photos, storage, *CHANGES)
    model = checkpoints(run)[-1].model(run)
    network, weights = load_model(model, mesh_of(run.settings), "float32")
    rows, plain = rows_of(run, dataset, "train"), network.bind(weights)
    images = network.task.encode(rows)["input.image"] / 127.5 - 1
    logits = np.array([plain(numbers=one.reshape(1, -1))[0] for one in images])
    return run, dataset, model, rows, logits


@pytest.mark.parametrize("count", [37, 5])
def test_metrics_are_those_of_scikit_learn_whatever_the_padding(barely_trained, count):
    run, dataset, model, rows, logits = barely_trained
    network, weights = load_model(model, mesh_of(run.settings), "float32")
    found, calibration = Evaluator(network, 16).measure(
        weights, Blocks(run.layout, dataset.splits["train"]), count
    )
    probabilities = softmax(logits * calibration.scale, 1)
    places = np.sort(permutation(len(rows), 0)[:count])
    classes, truth = list(dataset.preprocessing.classes), rows["label"].take(places).to_pylist()
    guesses = [classes[index] for index in probabilities[places].argmax(1)]
    assert guesses != truth
    expected = {
        "accuracy": metrics.accuracy_score(truth, guesses),
        "macro_f1": metrics.f1_score(truth, guesses, average="macro"),
        "loss": metrics.log_loss(truth, probabilities[places], labels=classes),
    }
    assert {name: found.metrics[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    matrix = metrics.confusion_matrix(truth, guesses, labels=classes)
    np.testing.assert_array_equal(found.confusion.counts, matrix)


def test_memory_does_not_grow_with_the_rows(barely_trained):
    run, dataset, model, _, _ = barely_trained
    network, weights = load_model(model, mesh_of(run.settings), "float32")
    evaluator, peaks = Evaluator(network, 64), []
    for copies in (10, 10, 100):
        tracemalloc.start()
        evaluator.measure(weights, Blocks(run.layout, dataset.splits["train"] * copies), 980)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 2 * peaks[1]


def test_stopped_predictions_go_on_and_hold_each_row_once(barely_trained):
    run, dataset, model, rows, logits = barely_trained
    probabilities = softmax(logits * model.spec.calibration.scale, 1)
    predict_rows(
        changed(run, "predict.shard_rows=22"), model, dataset, "train", mesh_of(run.settings)
    )
    folder = Path(units.predictions_uri(run))
    (folder / "part-000001.parquet").unlink()
    kept = os.stat(folder / "part-000000.parquet")
    predict_rows(run, model, dataset, "train", mesh_of(run.settings))
    assert os.stat(folder / "part-000000.parquet").st_mtime_ns == kept.st_mtime_ns
    table = pq.read_table(folder)
    assert table["id"].equals(rows["id"]) and table["label"].equals(rows["label"])
    classes = pa.array(dataset.preprocessing.classes)
    assert table["prediction"].to_pylist() == classes.take(probabilities.argmax(1)).to_pylist()
    np.testing.assert_allclose(table["score"], probabilities.max(1), atol=1e-5)

    predict_rows(run, model, dataset, "test", mesh_of(run.settings))
    assert pq.read_table(folder)["id"].equals(rows_of(run, dataset, "test")["id"])


def test_a_class_that_the_model_never_saw_counts_against_it():
    task = Classify(
        Preprocessing(
            row=Schema(inputs={"x": Column(kind="image", shape=(1, 1, 1))}), classes=("a", "b")
        )
    )
    batch = {"label": np.array([0, -1]), "mask": np.ones(2)}
    totals = task.tally(np.array([[9.0, 0.0], [9.0, 0.0]]), batch)
    probabilities = [[*softmax([9, 0]), 0]] * 2
    expected = metrics.log_loss(["a", "new"], probabilities, labels=["a", "b", "new"])
    found = task.summarize({name: np.asarray(total) for name, total in totals.items()}).metrics
    assert (found["accuracy"], found["loss"]) == pytest.approx((0.5, expected), rel=0.01)

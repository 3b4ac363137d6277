"""What follows from the data where the settings leave it open, and only there."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss

from support.data import write_csv
from support.language import DECODER, all_pieces, sums, write_jsonl
from support.runs import LEARNER, prepared_run, rows_of, settings_for, whole_run
from tpuflow.config.settings_file import settings_from
from tpuflow.core.columns import to_numpy
from tpuflow.core.errors import InputError
from tpuflow.preflight.preparation import prepare
from tpuflow.preflight.resolution import resolve
from tpuflow.preflight.sketching import sketch_run

OPEN = ("train.steps=", "train.batch_size=", "checkpoint.every_steps=", "train.log_every=100")


def notes(count, length=185):
    return [
        {"text": f"{n:04} " + "and so on " * (length // 10 - 1) + "no!yes"[n % 2 * 3 :][:3]}
        | {"label": n % 2}
        for n in range(count)
    ]


@pytest.mark.parametrize(("changes", "length"), [((), 256), (("data.length=64",), 64)])
def test_a_text_is_read_to_its_end_unless_the_length_is_set(tmp_path, changes, length):
    source = write_csv(tmp_path / "a.csv", notes(100))
    run, dataset = prepared_run(source, tmp_path, "model.name=bert", *changes)
    column = dataset.preprocessing.row.inputs["text"]
    tokens, segments = to_numpy(rows_of(run, dataset, "test"), "text", column)[0]
    assert column.shape == (2, length)
    assert bytes(tokens[segments > 0][1:].tolist()).endswith((b"no!", b"yes")) == (not changes)
    assert prepare(run).defaults.get("data.length") == (None if changes else "256")


def test_a_second_text_is_used_or_refused(tmp_path):
    rows = [row | {"title": f"the note number {n}"} for n, row in enumerate(notes(100, 30))]
    source = write_csv(tmp_path / "a.csv", rows)
    with pytest.raises(InputError, match=r"set it to \[text, title\]"):
        prepared_run(source, tmp_path, "model.name=bert")
    _, dataset = prepared_run(source, tmp_path, "model.name=bert", "data.text=text", run_id="two")
    assert list(dataset.card.left_out) == ["title"]


def test_one_long_chat_makes_room_for_itself(tmp_path):
    rows = [*sums(50), {"prompt": "x" * 1100, "response": "y" * 100}]
    source = write_jsonl(tmp_path / "a.jsonl", rows)
    run, dataset = prepared_run(source, tmp_path, *DECODER, "data.length=")
    assert dataset.preprocessing.row.length == 1536 and not dataset.rejected
    assert all_pieces(run, dataset)["a.jsonl:51"][1][-101:] == [ord("y")] * 100 + [257]


@pytest.mark.full
def test_thirty_chats_are_read_a_few_times_and_the_run_says_so(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", sums(30))
    settings = settings_for(source, tmp_path / "s", *DECODER, *OPEN, "data.test_share=0.2")
    summary = whole_run(settings)
    assert 3 <= summary.epochs <= 20 and "epochs" in Path(summary.report).read_text()
    steps, batch = (int(summary.defaults[f"train.{key}"]) for key in ("steps", "batch_size"))
    _, dataset = prepared_run(source, tmp_path / "t", *DECODER, "data.test_share=0.2")
    assert summary.epochs == steps * batch / dataset.rows("train")
    assert sketch_run(settings)[0].train.steps == steps
    assert whole_run(settings).steps["train"] == "reused"
    tuning = [("model.init_from", summary.model), ("name", "tuned"), ("train.batch_size", 2)]
    prepared = prepare(resolve(settings_from(settings.model_dump(), tuning), "train", "two"))
    assert 3 <= prepared.epochs <= 10.5 and "train.batch_size" not in prepared.chosen


def run_and_peer(tmp_path, columns, labels, peer, *changes):
    """Return a run with the defaults, its results, and what a peer needs to give the same."""
    rows = [{f"x{n}": own[at] for n, own in enumerate(columns)} for at in range(len(labels))]
    rows = [row | {"label": label} for row, label in zip(rows, labels.tolist(), strict=True)]
    source = write_csv(tmp_path / "a.csv", rows)
    summary = whole_run(settings_for(source, tmp_path / "s", *OPEN, *changes))
    found = pq.read_table(summary.predictions).to_pydict()
    tested = [int(name.split(":")[1]) - 1 for name in found["id"]]
    matrix = np.stack([own for own in columns if own.dtype.kind == "f"], 1)
    peer.fit(np.delete(matrix, tested, 0), np.delete(labels, tested))
    return summary, found, matrix[tested], labels[tested]


@pytest.mark.parametrize(
    ("loss", "steps"),
    [
        pytest.param("gamma", "300", marks=pytest.mark.full),
        pytest.param("poisson", "", marks=[pytest.mark.full, pytest.mark.long]),
    ],
)
def test_a_skewed_target_gets_no_negative_prediction(tmp_path, loss, steps):
    random, peer = np.random.default_rng(0), HistGradientBoostingRegressor(random_state=0)
    x = random.normal(size=(4, 5000)).round(4)
    y = np.exp(3 + 1.5 * x[0] + x[1] + 0.2 * random.normal(size=5000))
    y = y.round(4) if loss == "gamma" else random.poisson(y / 10)
    changes = ("task=regress", f"train.steps={steps}")
    summary, found, inputs, truth = run_and_peer(tmp_path, x, y, peer, *changes)
    assert summary.defaults["task_options.loss"] == loss and min(found["prediction"]) > 0
    ours, theirs = (
        np.median(abs(own - truth)[truth > 0] / truth[truth > 0])
        for own in (np.array(found["prediction"]), peer.predict(inputs))
    )
    print(ours, theirs, summary.metrics, summary.reason)
    assert ours < 1.05 * theirs and summary.promoted


@pytest.mark.full
def test_a_head_that_gives_logarithms_is_not_read_as_the_label(tmp_path):
    rows = [{"x": n / 400, "label": 1.02**n} for n in range(400)]
    source, small = write_csv(tmp_path / "a.csv", rows), ("task=regress", *LEARNER)
    first = whole_run(settings_for(source, tmp_path, *small, "task_options.loss=gamma"))
    changes = (f"model.init_from={first.model}", "task_options.loss=squared")
    second = whole_run(settings_for(source, tmp_path, *small, *changes), run_id="two")
    assert second.baseline["rmse"] == pytest.approx(first.baseline["rmse"], rel=1e-4)  # the mean


def test_a_loss_that_is_set_stays(tmp_path):
    rows = [{"x": n % 17, "label": 1.05 ** (n % 200) - 2} for n in range(400)]
    source = write_csv(tmp_path / "a.csv", rows)
    with pytest.raises(InputError, match="needs labels of 0 or more"):
        prepared_run(source, tmp_path, "task=regress", "task_options.loss=gamma")
    with pytest.raises(InputError, match="is for the task regress"):
        prepared_run(source, tmp_path, "task_options.loss=gamma", run_id="two")


@pytest.mark.full
@pytest.mark.long
def test_validation_comes_before_a_wide_category_is_learnt_by_heart(tmp_path):
    random, peer = np.random.default_rng(0), HistGradientBoostingClassifier(random_state=0)
    x = random.normal(size=(6, 3000)).round(4)
    shops = np.array([f"shop{n}" for n in random.integers(0, 1000, 3000)])
    y = random.random(3000) < 1 / (1 + np.exp(-1.2 * x[0] - x[1]))
    summary, _, inputs, truth = run_and_peer(tmp_path, [*x, shops], y, peer)
    theirs = log_loss(truth, peer.predict_proba(inputs))
    print(summary.metrics, theirs)
    assert summary.defaults["checkpoint.every_steps"] == "25"
    assert summary.metrics["loss"] < theirs + 0.02


@pytest.mark.parametrize("spell", [list, str, lambda tags: str(tags).replace("'", '"')])
def test_lists_of_tags_are_no_classes(tmp_path, spell):
    rows = [{"x": n * 0.1, "label": spell(list("ABCAB"[n % 3 :][: 1 + n % 2]))} for n in range(99)]
    with pytest.raises(InputError, match="holds lists"):
        prepared_run(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path)

"""The manual's jobs, held to scikit-learn on the predictions that they write."""

import datetime
import json
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow.parquet as pq
import pytest
from PIL import Image
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

import tpuflow
from support.data import write_csv
from support.language import write_jsonl
from support.manual import settings_in_manual
from support.runs import launched, settings_for, stop_at, stopping_at, train, whole_run
from tpuflow.core.errors import InputError

NARROW = "model.options={width: 32, members: 2}"


def results(summary):
    rows = pq.read_table(summary.predictions).to_pylist()
    return {name: [row[name] for row in rows] for name in rows[0]}


def calibration_error(truths, chances, weights):
    bins = np.searchsorted(np.linspace(0, 1, 11)[1:-1], chances)
    return abs(np.bincount(bins, weights * (chances - truths))).sum() / weights.sum()


def of_two_classes(truths, guesses, chances, weights):
    w = {"sample_weight": weights}
    return {
        "accuracy": metrics.accuracy_score(truths, guesses, **w),
        "macro_f1": metrics.f1_score(truths, guesses, average="macro", **w),
        "loss": metrics.log_loss(truths, chances, **w),
        "calibration_error": calibration_error(truths, chances, weights),
        "precision": metrics.precision_score(truths, guesses, **w),
        "recall": metrics.recall_score(truths, guesses, **w),
        "f1": metrics.f1_score(truths, guesses, **w),
        "roc_auc": metrics.roc_auc_score(truths, chances, **w),
        "pr_auc": metrics.average_precision_score(truths, chances, **w),
    }


def parts(count):
    """One in fifty has a defect, from heat and from being made on a Monday."""
    random, start = np.random.default_rng(0), datetime.datetime(2025, 1, 1)
    for number in range(count):
        made, heat = start + datetime.timedelta(int(random.integers(600))), random.normal()
        odds = -9 + 3.2 * heat + 4 * (made.weekday() == 0)
        yield {
            "serial": f"s{number}",
            "made": made,
            "heat": round(heat, 4),
            "noise": round(random.normal(), 4),
            "line": "AB"[random.integers(2)],
            "batch": f"b{random.integers(1500)}",
            "sample_weight": int(random.integers(1, 4)),
            "defect": "bad" if random.logistic() < odds else "fine",
        }


@pytest.fixture(scope="module")
def defects(tmp_path_factory):
    folder, book, rows = tmp_path_factory.mktemp("defects"), openpyxl.Workbook(), list(parts(9000))
    for cells in (["Inspections"], [], list(rows[0]), *(list(row.values()) for row in rows)):
        book.active.append(cells)
    book.save(folder / "parts.xlsx")
    changes = NARROW, "data.test_share=0.3", "predict.columns=sample_weight", "train.steps=2000"
    settings = settings_in_manual("defects", folder, *changes, "checkpoint.every_steps=50")
    return settings, whole_run(settings), rows


def test_a_rare_class_is_found_and_measured_as_scikit_learn_does(defects):
    _, summary, rows = defects
    found = results(summary)
    truths, guesses = (np.array(found[name]) == "bad" for name in ("label", "prediction"))
    chances = np.array([scores["bad"] for scores in found["scores"]])
    given = truths, guesses, chances, np.array(found["sample_weight"], float)
    assert 0.015 < np.mean([row["defect"] == "bad" for row in rows]) < 0.03
    assert summary.metrics == pytest.approx(of_two_classes(*given), abs=1e-5)
    assert summary.metrics["recall"] > 0.5 and summary.metrics["calibration_error"] < 0.03
    assert (summary.metric, summary.promoted) == ("pr_auc", True)
    assert (guesses == (chances >= summary.threshold)).all() and summary.threshold < 0.5
    fine = metrics.recall_score(~truths, ~guesses, sample_weight=given[3])
    assert summary.by_label["fine"]["recall"] == pytest.approx(fine)
    assert [it.value for it in summary.slices] == ["A", "B"]
    for it in summary.slices:
        inside = np.array(found["line"]) == it.value
        expected = of_two_classes(*(values[inside] for values in given))
        assert it.metrics == pytest.approx(expected, abs=1e-5) and it.rows == inside.sum()
    worst = np.argsort(np.where(truths, chances, 1 - chances))[:10]
    assert [row["id"] for row in summary.worst] == [found["id"][at] for at in worst]
    assert list(summary.importance)[:2] == ["heat", "made"] and summary.importance["batch"] < 0.03
    page = Path(summary.report).read_text()
    assert all(it in page for it in ("ROC curve", "Test metrics by line", summary.worst[0]["id"]))


def test_a_stored_classifier_decides_as_its_run_did_however_dates_are_spelled(defects):
    _, summary, rows = defects
    found, by_id = results(summary), {row["serial"]: row for row in rows}
    spelled = [by_id[it] | {"made": f"{by_id[it]['made']:%d/%m/%Y}"} for it in found["id"]]
    again = tpuflow.load_model(summary.model).predict(spelled)
    assert again["prediction"].to_pylist() == found["prediction"]
    assert again["score"].to_pylist() == pytest.approx(found["score"], abs=1e-5)
    eager = tpuflow.load_model(summary.model, {"task_options.threshold": 0.01}).predict(spelled)
    expected = ["bad" if scores["bad"] >= 0.01 else "fine" for scores in found["scores"]]
    assert eager["prediction"].to_pylist() == expected != found["prediction"]


@pytest.mark.full
def test_patience_ends_a_run_at_one_step_however_it_is_interrupted(defects):
    settings, summary, _ = defects
    folder = Path(settings.storage, "runs/one")
    last = json.loads((folder / "trained.json").read_text())["steps"]
    best = json.loads(Path(summary.model, "model.json").read_text())["step"]
    assert last == best + 5 * 50 < 2000
    assert summary.epochs == pytest.approx(last * 128 / summary.rows["train"])
    assert whole_run(settings).model == summary.model and not launched
    other = settings.model_copy(update={"name": "again"})
    for step in (last - 70, last):  # between two validations, and at the last of them
        with stopping_at(step):
            whole_run(other, run_id="two")
    assert whole_run(other, run_id="two").weights_sha256 == summary.weights_sha256


@pytest.mark.full
def test_two_hosts_measure_as_one_device_does(defects):
    settings, summary, _ = defects
    evaluate = settings.evaluate.model_copy(update={"accelerator": "cpu-2x2", "by": ("Line",)})
    scored = whole_run(settings.model_copy(update={"evaluate": evaluate}), run_id="scored")
    assert scored.model == summary.model and launched[0] == "evaluate"
    assert scored.metrics == pytest.approx(summary.metrics, abs=1e-5)
    assert scored.importance == pytest.approx(summary.importance, abs=1e-4)
    assert scored.slices[1].metrics == pytest.approx(summary.slices[1].metrics, abs=1e-5)
    assert [row["id"] for row in scored.worst] == [row["id"] for row in summary.worst]


@pytest.mark.full
@pytest.mark.long
def test_two_hosts_run_out_of_patience_at_the_step_that_one_does(defects):
    settings, summary, _ = defects
    spread = settings.model_copy(update={"accelerator": "cpu-2x1", "name": "spread"})
    trained = whole_run(spread, run_id="spread")
    assert trained.epochs == summary.epochs
    assert trained.metrics == pytest.approx(summary.metrics, abs=0.03)


@pytest.mark.full
def test_class_weights_move_decisions_and_leave_probabilities(tmp_path):
    random = np.random.default_rng(0)
    rows = [{"x": random.normal(k), "label": "abc"[k]} for k in random.choice(3, 4000)]
    changes = NARROW, "task_options.class_weights={A: 6}", "train.steps=200", "train.batch_size=128"
    source = write_csv(tmp_path / "a.csv", rows)
    summary = whole_run(
        settings_for(source, tmp_path / "s", *changes, "checkpoint.every_steps=200")
    )
    found = results(summary)
    chances = np.array([list(scores.values()) for scores in found["scores"]])
    assert found["prediction"] == ["abc"[at] for at in (chances * [6, 1, 1]).argmax(1)]
    assert chances.mean(0) == pytest.approx([1 / 3] * 3, abs=0.04)
    truths = np.array(found["label"])[:, None] == list("abc")
    is_right = truths[np.arange(len(truths)), chances.argmax(1)]
    expected = {
        "roc_auc": metrics.roc_auc_score(found["label"], chances, multi_class="ovr"),
        "pr_auc": metrics.average_precision_score(truths, chances),
        "macro_f1": metrics.f1_score(found["label"], found["prediction"], average="macro"),
        "calibration_error": calibration_error(is_right, chances.max(1), np.ones(len(truths))),
    }
    assert {name: summary.metrics[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def assert_tags_are_measured(summary, weights=None):
    found = results(summary)
    encode = MultiLabelBinarizer(classes=list(found["scores"][0])).fit_transform
    truths, guesses = encode(found["label"]), encode(found["prediction"])
    chances = np.array([list(scores.values()) for scores in found["scores"]])
    weights = np.array(found[weights], float) if weights else np.ones(len(truths))
    w, each = {"sample_weight": weights}, weights.repeat(truths.shape[1])
    assert (guesses == (chances >= np.float32(summary.threshold))).all()
    assert summary.metrics == pytest.approx(
        {
            "micro_f1": metrics.f1_score(truths, guesses, average="micro", **w),
            "macro_f1": metrics.f1_score(truths, guesses, average="macro", **w),
            "precision": metrics.precision_score(truths, guesses, average="micro", **w),
            "recall": metrics.recall_score(truths, guesses, average="micro", **w),
            "accuracy": metrics.accuracy_score(truths, guesses, **w),
            "loss": metrics.log_loss(truths.ravel(), chances.ravel(), sample_weight=each),
            "calibration_error": calibration_error(truths.ravel(), chances.ravel(), each),
            "roc_auc": metrics.roc_auc_score(truths, chances, **w),
            "pr_auc": metrics.average_precision_score(truths, chances, **w),
        },
        abs=1e-5,
    )
    assert summary.metrics["roc_auc"] > 0.8 and summary.promoted
    return found


def test_a_table_is_tagged(tmp_path):
    random = np.random.default_rng(0)
    rows = [
        {"a": a, "b": b, "w": 1 + n % 3}
        | {"label": ";".join(["Hot"] * int(a > noise) + ["wet, cold"] * int(b > 1 + noise))}
        for n, (a, b, noise) in enumerate(random.normal(size=(1500, 3)) * [1, 1, 0.5])
    ]
    changes = NARROW, "task=tag", "data.weight=w", "predict.columns=w", "train.steps=100"
    changes += ("checkpoint.every_steps=100", "accelerator=cpu-2")
    source = write_csv(tmp_path / "a.csv", rows)
    with pytest.raises(InputError, match=r"task_options\.separator: is needed"):
        whole_run(settings_for(source, tmp_path / "s", *changes))
    settings = settings_for(source, tmp_path / "s", *changes, "task_options.separator=;")
    found = assert_tags_are_measured(whole_run(settings), "w")
    assert list(found["scores"][0]) == ["Hot", "wet, cold"] and [] in found["label"]


@pytest.mark.full
def test_texts_are_tagged(tmp_path):
    random, words = np.random.default_rng(0), {"billing": "$", "crash": "!", "question": "?"}
    rows = []
    for _ in range(1000):
        topics = [topic for topic in words if random.random() < 0.3]
        body = random.permutation([*map(words.get, topics), *random.choice(list("abcdefgh"), 8)])
        rows.append({"body": "".join(body), "topics": topics})
    write_jsonl(tmp_path / "tickets.jsonl", rows)
    changes = "data.length=16", "train.steps=60", "train.batch_size=32", "checkpoint.every_steps=60"
    assert_tags_are_measured(whole_run(settings_in_manual("tickets", tmp_path, *changes)))


def write_leaves(folder):
    folder.mkdir()
    random, rows = np.random.default_rng(0), []
    for number in range(400):
        has = random.random(2) < 0.4
        pixels = random.normal([80 + 60 * has[0], 120, 80 + 60 * has[1]], 30, (16, 16, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
        diseases = "|".join(np.array(["rust", "blight"])[has])
        rows.append({"file": f"{number}.png", "diseases": diseases, "farm": f"0{number % 7}"})
    return write_csv(folder / "labels.csv", rows).parent


@pytest.mark.full
def test_images_are_tagged_and_carry_their_tables_columns(tmp_path):
    write_leaves(tmp_path / "leaves")
    changes = "train.steps=40", "train.batch_size=32", "checkpoint.every_steps=40"
    summary = whole_run(settings_in_manual("plants", tmp_path, *changes, "evaluate.by=farm"))
    found = assert_tags_are_measured(summary)
    assert found["farm"] == [f"0{int(name[:-4]) % 7}" for name in found["id"]]
    assert len(summary.slices) == 7


@pytest.mark.full
def test_a_run_with_every_augmentation_resumes_to_the_same_weights(photos, tmp_path):
    every = "train.augment=[crop, flip, colour, mixup]"
    unbroken = train(photos, tmp_path, every)[1].weights_sha256
    stop_at(6, photos, tmp_path, every, run_id="two")
    assert train(photos, tmp_path, every, run_id="two")[1].weights_sha256 == unbroken
    assert train(photos, tmp_path, "train.augment=flips", run_id="3")[1].weights_sha256 != unbroken


@pytest.mark.parametrize("loss", ["squared", "gamma"])
def test_several_targets_of_which_some_are_missing(tmp_path, loss):
    rows = [
        {"sand": a, "water": b, "w": 1 + n % 3, "Strength": 900 * np.exp(a + c / 9)}
        | {"slump": np.exp(b / 2 + c / 9) if n % 4 else None}
        for n, (a, b, c) in enumerate(np.random.default_rng(0).uniform(-1, 1, (1000, 3)))
    ]
    write_csv(tmp_path / "mixes.csv", rows)
    changes = NARROW, "data.weight=w", "predict.columns=w", f"task_options.loss={loss}"
    changes += ("train.steps=150", "checkpoint.every_steps=150")
    summary = whole_run(settings_in_manual("concrete", tmp_path, *changes))
    found = results(summary)
    scorers = {
        "r2": metrics.r2_score,
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
    } | ({"gamma_deviance": metrics.mean_gamma_deviance} if loss == "gamma" else {})
    for target, measured in summary.by_label.items():
        each = zip(found["label"], found["prediction"], found["w"], strict=True)
        true, said, w = np.array(
            [(a[target], b[target], c) for a, b, c in each if a[target]], float
        ).T
        expected = {name: it(true, said, sample_weight=w) for name, it in scorers.items()}
        assert measured == pytest.approx(expected, rel=1e-3) and measured["r2"] > 0.85
    mean = np.mean([summary.by_label[name]["rmse"] for name in ("strength", "slump")])
    assert summary.metrics["rmse"] == pytest.approx(mean)
    assert summary.importance.keys() == {"sand", "water"}


@pytest.mark.full
def test_quantiles_follow_the_weekday_of_later_dates(tmp_path):
    random, start = np.random.default_rng(0), datetime.date(2024, 1, 1)
    days = [start + datetime.timedelta(n) for n in range(500)]
    rows = [
        {"day": day, "shop": shop, "sold": round(random.normal(50 + 40 * (day.weekday() > 4), 5))}
        for day in days
        for shop in "abcd"
    ]
    write_csv(tmp_path / "sales.csv", rows)
    changes = NARROW, "train.steps=200", "checkpoint.every_steps=100"
    summary = whole_run(settings_in_manual("demand", tmp_path, *changes))
    found = results(summary)
    true, said = np.array(found["label"]), np.array([[*it.values()] for it in found["quantiles"]]).T
    each = zip(said, (0.1, 0.5, 0.9), strict=True)
    pinball = np.mean([metrics.mean_pinball_loss(true, it, alpha=level) for it, level in each])
    assert summary.metrics["pinball"] == pytest.approx(pinball, rel=1e-4)
    assert summary.metrics["coverage"] == pytest.approx(
        np.mean((said[0] <= true) & (true <= said[2]))
    )
    assert 0.65 < summary.metrics["coverage"] < 0.95 and summary.metrics["mae"] < 5.5
    assert found["prediction"] == list(said[1]) and (np.diff(said, axis=0) >= 0).all()
    assert (summary.metric, summary.promoted, len(true)) == ("pinball", True, 200)


@pytest.mark.full
def test_a_click_log_offers_new_items_to_new_users(tmp_path):
    """A visitor likes the kind of their age. Products and visitors from 200 on come late."""
    random, rows = np.random.default_rng(0), []
    for time in range(6000):
        visitor, product = random.integers(240 if time >= 5400 else 200, size=2).tolist()
        rows.append(
            {"visitor": visitor, "age": 20 + 10 * (visitor % 4), "product": f"p{product}"}
            | {"kind": f"k{product % 4}", "hour": int(random.integers(24)), "time": time}
            | {"clicked": int(random.random() < (0.9 if visitor % 4 == product % 4 else 0.02))}
        )
    write_csv(tmp_path / "clicks.csv", rows)
    write_csv(tmp_path / "visitors.csv", [{"visitor": n} for n in range(200)])
    changes = "train.steps=300", "checkpoint.every_steps=150", "accelerator=cpu-2"
    summary = whole_run(settings_in_manual("shop", tmp_path, *changes, "task_options.k=40"))
    lists = results(summary)["prediction"]
    offered = [(user, int(name[1:])) for user, names in enumerate(lists) for name in names]
    assert np.mean([user % 4 == product % 4 for user, product in offered]) > 0.9
    for name in ("recall", "recall_new_users", "recall_new_items"):
        assert summary.metrics[name] > summary.baseline[name] + 0.25
    model = tpuflow.load_model(summary.model, {"predict.top_k": 40})
    [names] = model.predict([{"visitor": "nobody", "age": 30}])["prediction"].to_pylist()
    products = np.array([int(name[1:]) for name in names])
    assert np.mean(products % 4 == 1) > 0.9 and (products >= 200).any()

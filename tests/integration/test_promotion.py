"""The verdict: against chance, against the starting model, and against the champion."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.stats

import tpuflow
from support.coins import as_chats, coin_rows, write_scans
from support.command import ROOT
from support.data import customers, write_csv
from support.language import DECODER, sums, write_jsonl
from support.runs import LEARNER, prepared_run, settings_for, whole_run
from tpuflow.components.promote.by_hand import promote_version
from tpuflow.core.errors import InputError
from tpuflow.data import seen
from tpuflow.data.history import met_before, seen_by
from tpuflow.inference.scores import Score, Scored
from tpuflow.inference.verdict import judge, lead_of
from tpuflow.models.contracts import Measures
from tpuflow.preflight.preparation import prepare
from tpuflow.preflight.resolution import resolve
from tpuflow.runs.artifacts import Contest
from tpuflow.runs.registry import Promotion, Registry, open_model

LEARNING = ("train.steps=80", "train.batch_size=64", "train.learning_rate=0.01")
LEARNING += ("checkpoint.every_steps=80",)


def scored(metric, folds):
    """A metric that is the mean of its values on folds of one size."""
    without = {n: {metric: float(np.delete(folds, n).mean())} for n in range(len(folds))}
    return Scored(measures=Measures(metrics={metric: float(np.mean(folds))}), without=without)


def test_the_margin_is_that_of_a_paired_t_test():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 12))
    lead = lead_of(scored("loss", ours), scored("loss", theirs), "loss", -1)
    interval = scipy.stats.ttest_rel(theirs, ours).confidence_interval(0.98)
    assert (lead.size - lead.margin, lead.size + lead.margin) == pytest.approx(tuple(interval))


@pytest.mark.parametrize(
    ("metric", "threshold", "value", "baseline", "rows", "champion", "promoted", "said"),
    [
        ("accuracy", 0.9, 0.901, 0.5, 500, None, True, "no champion"),
        ("accuracy", 0.9, 0.89, 0.5, 500, 0.5, False, "misses the threshold"),
        ("accuracy", 0.9, 0.98, 0.98, 500, None, False, "does not beat the baseline"),
        ("accuracy", "", 0.52, 0.5, 500, None, False, "by more than chance"),
        ("accuracy", "", 0.52, 0.5, 30, None, True, "too few to tell"),
        ("accuracy", "", 0.48, 0.5, 30, None, False, "does not beat the baseline"),
        ("accuracy", "", 0.52, 0.5, 30, 0.4, False, "models promote"),
        ("accuracy", "", 0.95, 0.5, 500, 0.96, False, "does not beat the champion's 0.96"),
        ("accuracy", "", 0.96, 0.5, 500, 0.95, True, "a lead of 0.01 \u00b1"),
        ("loss", 0, 0.1, 1, 500, None, False, "misses the threshold"),
        ("loss", 0.5, 0.3, 1, 500, 0.4, True, "beats the champion's 0.4"),
        ("loss", 0.5, 0.4, 1, 500, 0.3, False, "does not beat the champion"),
    ],
)
def test_the_rule(metric, threshold, value, baseline, rows, champion, promoted, said):
    changes = ("task=classify", f"promote.metric={metric}", f"promote.threshold={threshold}")
    noise = np.tile([0.125, -0.125], 8)
    ours, guess = scored(metric, value + noise), scored(metric, baseline - noise)
    score = Score(**dict(ours), execution="", rows=rows, guesses={"a guess": guess})
    contest = champion and Contest(champion="", rows=rows)
    verdict = judge(
        settings_for("x", "y", *changes),
        score,
        None,
        contest,
        lambda _: (ours, scored(metric, champion - noise)),
    )
    assert verdict.promoted is promoted and said in verdict.reason


@pytest.mark.parametrize("metric", ["", "recall"])
def test_a_model_that_cannot_find_rare_rows_is_not_promoted_and_predicts_nothing(tmp_path, metric):
    rows = [
        row | {"label": "fraud" if n % 50 == 0 else "fine"} for n, row in enumerate(coin_rows(2000))
    ]
    source = write_csv(tmp_path / "a.csv", rows)
    changes = (f"promote.metric={metric}", f"predict.source={source}", "train.learning_rate=0.01")
    summary = whole_run(settings_for(source, tmp_path / "s", *changes))
    assert summary.metric == (metric or "pr_auc") and summary.metrics["recall"] > 0
    assert not summary.promoted and "does not beat" in summary.reason
    assert (summary.predictions, summary.steps["predict"]) == ("", "skipped")
    assert "was not promoted" in summary.warnings[0] and not (tmp_path / "s/predictions").exists()


def test_a_coin_is_not_promoted_for_its_f1(tmp_path):
    source = write_csv(tmp_path / "a.csv", coin_rows(2000))
    summary = whole_run(settings_for(source, tmp_path, *LEARNING, "promote.metric=macro_f1"))
    assert summary.metrics["macro_f1"] > summary.baseline["macro_f1"] + 0.1
    assert not summary.promoted and "at random" in summary.reason


@pytest.mark.full
def test_two_models_meet_only_on_rows_that_neither_has_seen(tmp_path):
    rows, common = customers(1200), (*LEARNING, "data.label=plan", "data.id=code")
    first = whole_run(settings_for(write_csv(tmp_path / "a.csv", rows), tmp_path / "s", *common))
    # Other ids give other splits, and a further column makes the rows look new.
    rows = [row | {"code": f"n{row['code']}", "floor": n % 9} for n, row in enumerate(rows)]
    settings = settings_for(write_csv(tmp_path / "b.csv", rows), tmp_path / "s", *common)
    second = whole_run(settings, run_id="two")
    run, dataset = prepared_run(tmp_path / "a.csv", tmp_path / "t", *common)
    trained = {
        code
        for shard in dataset.splits["train"]
        for code in pq.read_table(run.layout.shards(shard.path))["id"].to_pylist()
    }
    tested = pq.read_table(second.predictions).to_pylist()
    fresh = [row["prediction"] == row["label"] for row in tested if row["id"][1:] not in trained]
    assert first.promoted and 20 <= len(fresh) < len(tested) / 2
    assert (
        f"On the {len(fresh)} test rows that neither has seen, its {np.mean(fresh):.6g}"
        in second.reason
    )


@pytest.mark.full
def test_a_leaky_champion_cannot_be_compared_or_gone_on_from(tmp_path):
    rows = [r | {"label": r["x0"] > 0} for r in coin_rows(300, members=6)]
    source, changes = write_csv(tmp_path / "a.csv", rows), (*LEARNING, "data.ignore=patient")
    assert whole_run(settings_for(source, tmp_path / "s", *changes)).promoted
    changes += ("data.group=patient",)
    mended = whole_run(settings_for(source, tmp_path / "s", *changes), run_id="two")
    assert (
        not mended.promoted and "too few (0)" in mended.reason and "models promote" in mended.reason
    )
    with pytest.raises(InputError, match=r"model\.init_from: it was trained on every test row"):
        prepared_run(source, tmp_path / "s", *changes, "model.init_from=champion", run_id="three")


@pytest.mark.full
def test_tuning_that_wrecks_a_model_is_not_promoted(tmp_path):
    source, changes = write_jsonl(tmp_path / "a.jsonl", sums(800)), (*DECODER, "train.steps=8")
    base = whole_run(settings_for(source, tmp_path / "s", *changes, "train.learning_rate=0.02"))
    assert base.promoted and base.baseline["loss"] > 5
    changes += ("name=tuned", f"model.init_from={base.model}", "train.learning_rate=30")
    tuned = whole_run(settings_for(source, tmp_path / "s", *changes), run_id="two")
    assert tuned.baseline == pytest.approx(base.metrics) and not tuned.promoted
    assert "does not beat the baseline, the starting model" in tuned.reason


@pytest.mark.parametrize("name", ["table", "text"])
def test_a_model_of_the_first_release_has_seen_its_stored_dataset(tmp_path, name):
    folder = shutil.copytree(ROOT / "tests/samples/1", tmp_path / "moved")
    registry = Registry.of(settings_for("x", folder / "storage", f"name={name}"))
    uri = registry.uri(registry.champion().version)
    stored = json.loads((folder / f"storage/runs/{name}/settings.json").read_text())
    data = [
        f"data.{key}={stored['data'][key]}" for key in ("label", "length") if stored["data"][key]
    ]
    [source] = folder.glob(f"data/{name}.*")
    changes = (*data, f"model.name={open_model(uri).spec.name}", "data.test_share=0.5")
    run, dataset = prepared_run(source, tmp_path / "new", *changes)
    known = seen_by(uri)
    barred = met_before(known, run.layout, dataset, "train", "validation", "test")
    summary = json.loads((folder / f"storage/runs/{name}/summary.json").read_text())
    assert known.is_complete and len(barred) == summary["rows"]["train"]
    shutil.rmtree(folder / "storage/datasets")
    assert not seen_by(uri).is_complete


def test_the_record_of_many_rows_never_misses_one(tmp_path, monkeypatch):
    monkeypatch.setattr(seen, "EXACT_ROWS", 1000)
    monkeypatch.setattr(seen, "FILTER_BITS", 2**17)
    ours, others = np.random.default_rng(0).integers(0, 2**64, (2, 60_000), np.uint64)
    record = seen.Seen()
    for some in (ours[:500], ours[500:]):  # as a model goes on from its ancestor
        record.add("content", some)
        record = seen.Seen.read(uri := str(tmp_path / "seen"), record.write(uri))
    assert record.holds(ours).all() and Path(uri).stat().st_size < 2**14 + 1000
    assert record.holds(others).mean() == pytest.approx(record.false_share, abs=0.02)


@pytest.mark.full
@pytest.mark.parametrize("datasets", [6, 42])
@pytest.mark.long
def test_coins_stay_within_chance_over_two_runs(tmp_path, datasets):
    """Copies, groups and a new column, as tables, images and chats. The second run goes on from
    the first, with its ids drawn anew and so with other splits."""
    chatting = (*DECODER, *LEARNING, "train.batch_size=16", "data.length=64")
    # The starting model must have nothing left to learn, or tuning would truly improve on it.
    both = [row | {"label": side} for row in coin_rows(3000, 99) for side in ("heads", "tails")]
    format_only = write_jsonl(tmp_path / "format.jsonl", as_chats(both))
    base = whole_run(settings_for(format_only, tmp_path / "base", *chatting, "train.steps=1000"))
    promoted, surprises = set(), []
    for seed in range(datasets):
        random, kind = np.random.default_rng(seed), ("table", "images", "chats")[seed % 3]
        copies, members = int(random.integers(1, 4)), int(random.choice([1, 3]))
        rows = coin_rows(200 + 600 // (copies * members), seed, copies, members)
        changes = ["data.test_share=0.3", *["data.group=patient"] * (members > 1)]
        changes += (*chatting, f"model.init_from={base.model}") if kind == "chats" else LEARNING
        for number in (0, 1):
            folder = tmp_path / f"{seed}/{number}"
            named = [r | {"id": f"{number}-{n}"} for n, r in enumerate(rows)]
            named = [row | {"added": random.normal()} for row in named] if number else named
            if kind == "chats":
                source = write_jsonl(folder / "a.jsonl", as_chats(named))
            else:
                source = (write_scans if kind == "images" else write_csv)(folder / "a.csv", named)
            own = (*changes, "data.id=id", *["model.init_from=champion"] * number)
            settings = settings_for(source, folder.parent / "storage", *own)
            summary = whole_run(settings, run_id=f"run{number}")
            promoted |= {seed} if summary.promoted else set()
            promote_version(settings, Path(summary.model).name)
            easy = 2 * (kind == "chats")  # learnt tokens beside the answer, which end the turn
            right = summary.metrics["accuracy"] * (1 + easy) - easy
            subjects = summary.rows["test"] / (copies * members)
            surprises.append((right - 0.5) * 2 * subjects**0.5)
    print(promoted, np.round(surprises, 1))
    assert len(promoted) <= datasets // 20
    assert max(surprises) < 3.5 and np.mean(surprises) < 3 / datasets**0.5


def test_of_racing_promotions_one_wins(tmp_path):
    registry = Registry.of(settings_for("x", tmp_path))
    rivals = [
        Promotion(number=1, version=f"v{n}", run_id="r", metrics={}, reason="") for n in range(8)
    ]
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(registry.add, rivals))
    registry.publish()
    assert won.count(True) == 1
    assert Promotion.read(registry.uri("champion.json")) == rivals[won.index(True)]


@pytest.mark.parametrize(("wanted", "message"), [("champion", "no champion"), ("v1", "no version")])
def test_a_missing_model_is_explained(tmp_path, wanted, message):
    with pytest.raises(InputError, match=message):
        Registry.of(settings_for("x", tmp_path)).locate(wanted)


@pytest.mark.full
def test_a_model_that_goes_on_learns_new_categories_and_keeps_the_old(tmp_path):
    def parcels(carriers, first):
        rows = [
            {
                "id": n,
                "carrier": carriers[n % len(carriers)],
                "depot": "xyz"[n // 4 % 3],
                "kg": n % 397,
            }
            for n in range(first, first + 400)
        ]
        return [it | {"label": it["carrier"] in ("b", "new bad")} for it in rows]

    changes = ("data.id=id", *LEARNER, "data.drift=ignore")
    source = write_csv(tmp_path / "a.csv", parcels(["b", "o"], 0))
    first = whole_run(settings_for(source, tmp_path / "s", *changes))
    write_csv(source, later := parcels(["b", "new bad", "new good", "o"], 400))
    settings = settings_for(source, tmp_path / "s", *changes, "model.init_from=champion")
    second = whole_run(settings, run_id="two")
    before = tpuflow.load_model(first.model).predict(later).to_pydict()
    tested = set(pq.read_table(second.predictions)["id"].to_pylist())
    right = [
        before["prediction"][at] == before["label"][at]
        for at, row in enumerate(later)
        if str(row["id"]) in tested
    ]
    assert second.baseline["accuracy"] == pytest.approx(sum(right) / len(right), abs=0.03)
    assert second.baseline["accuracy"] < 0.9 and second.metrics["accuracy"] > 0.97


@pytest.mark.full
def test_a_class_that_was_rare_stays_so_until_its_share_has_doubled(tmp_path, capsys):
    def churn(percent):
        draw = np.random.default_rng(percent)
        leaves = np.arange(2000) % 100 < percent
        calls = (draw.normal(size=2000) + 1.2 * leaves).round(3)
        rows = [
            {"calls": it, "label": "left" if has else "stayed"}
            for it, has in zip(calls, leaves, strict=True)
        ]
        source = write_csv(tmp_path / f"{percent}.csv", rows)
        return settings_for(source, tmp_path / "s", *LEARNER, "data.drift=ignore")

    assert whole_run(churn(12)).promoted
    results = pq.read_table(whole_run(churn(18), run_id="two").predictions).to_pydict()
    truth, said = (np.array(results[name]) == "left" for name in ("label", "prediction"))
    assert said[truth].mean() > 0.55  # the likeliest class finds about 0.25
    assert "is judged by" not in capsys.readouterr().err
    prepare(resolve(churn(40), "train", "three"))
    assert "judged by accuracy, and the champion was by pr_auc" in capsys.readouterr().err

"""Copies, groups and the future stay out of the rows that a model is scored on."""

import collections
import datetime
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

from support.coins import as_chats, coin_rows, write_scans
from support.data import customers, write_csv
from support.language import DECODER, pieces_of, write_jsonl
from support.runs import ids_by_split, prepared_run, settings_for, whole_run
from tpuflow.core.errors import InputError
from tpuflow.data import file_parts
from tpuflow.data.splitting import settling

KINDS = ("table", "images", "chats", "sentences")


def written(kind, folder, rows):
    """Return a source, and the settings that read it."""
    if kind == "images":
        return write_scans(folder / "scans", rows), ()
    if kind == "chats":
        return write_jsonl(folder / "a.jsonl", as_chats(rows)), (*DECODER, "data.length=64")
    if kind == "sentences":
        rows = [row | {"text": f"about {row['x0']} and {row['x1']}"} for row in rows]
        return write_csv(folder / "a.csv", rows), ("model.name=bert",)
    return write_csv(folder / "a.csv", rows), ()


def splits_of(kind, folder, rows, *changes):
    """Return the numbers of each split's rows."""
    source, own = written(kind, folder, rows)
    run, dataset = prepared_run(source, folder / "storage", *own, *changes)
    if kind == "chats":
        ids = {split: pieces_of(run, dataset, split) for split in dataset.splits}
    else:
        ids = ids_by_split(run, dataset)

    def number(name):
        return int(name.split(":")[1]) - 1 if ":" in name else int(name.removesuffix(".png"))

    return {split: set(map(number, names)) for split, names in ids.items()}


def assert_apart(splits, values):
    found = [{values[number] for number in numbers} for numbers in splits.values()]
    assert len(found) == 3 and not any(a & b for a, b in itertools.combinations(found, 2))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("changes", [(), ("data.id=serial_id",)])
def test_copies_share_a_split_under_any_id(tmp_path, kind, changes):
    rows = [row | {"serial_id": n} for n, row in enumerate(coin_rows(60, copies=6))]
    splits = splits_of(kind, tmp_path, rows, *changes)
    assert_apart(splits, [row["x0"] for row in rows])
    assert sum(map(len, splits.values())) == 360 and 6 <= len(splits["test"]) <= 90


def test_copies_are_found_across_parts_and_one_that_is_added_moves_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(file_parts, "PART_BYTES", 4096)
    monkeypatch.setattr(settling, "BUCKET_ROWS", 100)
    rows = [row | {"id": n} for n, row in enumerate(coin_rows(200, copies=3))]
    before = splits_of("table", tmp_path, rows[:400], "data.id=id")
    after = splits_of("table", tmp_path, rows, "data.id=id")
    assert_apart(after, [row["x0"] for row in rows])
    assert all(before[split] <= after[split] for split in before)


@pytest.mark.parametrize("columns", [3, 7])
def test_rows_that_repeat_by_chance_are_split_one_by_one(tmp_path, columns):
    answers = np.random.default_rng(0).choice(["yes", "no"], (2000, columns)).tolist()
    rows = [
        dict(zip("abcdefg", own, strict=False)) | {"label": own[0] == own[1]} for own in answers
    ]
    splits = splits_of("table", tmp_path, rows)
    assert 160 < len(splits["test"]) < 240
    assert len({tuple(answers[n]) for n in splits["test"]}) > 0.6 * 2**columns


def test_a_row_of_defaults_reaches_every_split_and_an_oversampled_class_does_not(tmp_path):
    rare = coin_rows(10, 1, copies=30)
    blank = [dict.fromkeys(rare[0], 0) | {"label": "heads"}] * 500
    rows = blank + rare + coin_rows(600)
    splits = splits_of("table", tmp_path, rows)
    assert 30 < len(splits["test"] & set(range(500))) < 70
    others = {split: numbers - set(range(500)) for split, numbers in splits.items()}
    assert_apart(others, [(row["x0"], row["x1"]) for row in rows])


@pytest.mark.parametrize("kind", KINDS)
def test_a_group_shares_a_split(tmp_path, kind):
    rows = coin_rows(60, members=5)
    assert_apart(
        splits_of(kind, tmp_path, rows, "data.group=Patient"), [r["patient"] for r in rows]
    )


def test_images_that_share_an_id_share_a_split(tmp_path):
    source = write_scans(tmp_path / "scans", coin_rows(60, members=5))
    ids = ids_by_split(*prepared_run(source, tmp_path / "storage", "data.id=patient"))
    assert set(collections.Counter(itertools.chain(*ids.values())).values()) == {5}
    assert not set(ids["test"]) & set(ids["train"])


@pytest.mark.parametrize("kind", ["table", "chats"])
def test_a_given_test_split_loses_the_copies_and_groups_of_train(tmp_path, kind):
    train, fresh = coin_rows(40, members=2), coin_rows(70, 1, members=2)
    fresh = [row for row in fresh if int(row["patient"][1:]) >= 40]
    test = [*fresh, train[0] | {"patient": "other"}, fresh[0] | {"x0": 9, "patient": "p1"}]
    write, shape = (write_csv, list) if kind == "table" else (write_jsonl, as_chats)
    for name, rows in {"train": train, "test": test}.items():
        write(tmp_path / f"data/{name}.{'csv' if kind == 'table' else 'jsonl'}", shape(rows))
    changes = ("data.group=patient", "data.validation_share=0", *DECODER * (kind == "chats"))
    _, dataset = prepared_run(
        tmp_path / "data", tmp_path / "storage", *changes, *["data.length=64"] * (kind == "chats")
    )
    assert (dataset.source_rows("train"), dataset.source_rows("test")) == (80, 60)
    assert dataset.card.warnings[0].startswith("2 rows are left out")


@pytest.mark.parametrize("added", [lambda n: "same", lambda n: n * 0.37])
@pytest.mark.parametrize("few", [False, True])
def test_a_row_keeps_its_split_when_rows_and_columns_are_added(tmp_path, added, few):
    rows = coin_rows(500)
    if few:
        rows = [{k: v if k == "label" else int(v > 0) for k, v in row.items()} for row in rows]
    before = splits_of("table", tmp_path, rows[:400])
    after = splits_of("table", tmp_path, [{"new": added(n)} | row for n, row in enumerate(rows)])
    assert before == {split: {n for n in numbers if n < 400} for split, numbers in after.items()}


DAYS = [datetime.date(2026, 1, 1) + datetime.timedelta(n * 37 % 100) for n in range(300)]


@pytest.mark.parametrize(
    ("kind", "spelling"),
    [
        *((kind, "%Y-%m-%d") for kind in KINDS),
        ("images", "%d/%m/%Y"),
        ("chats", "%d/%m/%Y"),
        *(("table", own) for own in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y 08:00", "%b %d, %Y")),
        *(("table", own) for own in ("%Y%m%d", "%Y-%m-%dT08:00:00+02:00", "%j")),
    ],
)
def test_the_newest_rows_are_held_out(tmp_path, kind, spelling):
    rows = [r | {"day": f"{day:{spelling}}"} for r, day in zip(coin_rows(300), DAYS, strict=True)]
    order = sorted(range(300), key=DAYS.__getitem__)
    expected = {"train": order[:240], "validation": order[240:270], "test": order[270:]}
    found = splits_of(kind, tmp_path, rows, "data.time=day")
    assert found == {split: set(numbers) for split, numbers in expected.items()}


def test_rows_age_from_test_into_train_as_partitions_arrive(tmp_path):
    def tested(days):
        for day in range(1, days + 1):
            (folder := tmp_path / f"data/dt=2026-03-{day:02}").mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.Table.from_pylist(coin_rows(20, day)), folder / "a.parquet")
        ids = ids_by_split(*prepared_run(tmp_path / "data", tmp_path / "s", "data.time=dt"))
        return {split: sorted({int(name[11:13]) for name in own}) for split, own in ids.items()}

    assert tested(3) == {"train": [1], "validation": [2], "test": [3]}
    assert tested(5) == {"train": [1, 2, 3], "validation": [4], "test": [5]}


@pytest.mark.parametrize(
    ("day", "changes", "message"),
    [
        (lambda n: f"0{1 + n % 9}/0{1 + n % 7}/2026", ("data.time=day",), "the day or the month"),
        (lambda n: ("13/01/2026", "01/13/2026")[n % 2], ("data.time=day",), "holds both"),
        (lambda n: "2026-01-01", ("data.time=day",), "1 different times"),
        (lambda n: "soon", ("data.time=day",), "no date or time"),
        (lambda n: "", ("data.group=day",), r"it has no day \(data.group\)"),
        (lambda n: n, ("data.group=dai",), "no column 'dai'"),
        (lambda n: n, ("data.group=label",), "is the label"),
        (lambda n: -n, ("data.weight=day",), "a number from 0 up"),
        (lambda n: 0, ("data.weight=day",), "has the weight 0"),
    ],
)
def test_what_cannot_split_or_weigh_is_named(tmp_path, day, changes, message):
    rows = [row | {"day": day(n)} for n, row in enumerate(coin_rows(100))]
    with pytest.raises(InputError, match=message):
        splits_of("table", tmp_path, rows, *changes)


@pytest.mark.parametrize("key", ["group", "time", "weight", "id"])
def test_a_source_with_no_columns_refuses_the_setting(photos, tmp_path, key):
    (tmp_path / "a.txt").write_text("line\n" * 5000)
    for source, changes in ((photos, ()), (tmp_path / "a.txt", DECODER)):
        with pytest.raises(InputError, match=f"^data.{key}: "):
            prepared_run(source, tmp_path / "storage", f"data.{key}=patient", *changes)


@pytest.mark.full
def test_weights_are_no_input_and_count_in_the_loss_and_the_metrics(tmp_path):
    rows = [r | {"sample_weight": 9 if r["label"] == "tails" else 1} for r in coin_rows(1000)]
    changes = ("train.steps=40", "train.batch_size=64", "promote.metric=accuracy")
    summary = whole_run(settings_for(write_csv(tmp_path / "a.csv", rows), tmp_path / "s", *changes))
    found = pq.read_table(summary.predictions).to_pydict()
    weights = [9 if label == "tails" else 1 for label in found["label"]]
    expected = metrics.accuracy_score(found["label"], found["prediction"], sample_weight=weights)
    assert summary.metrics["accuracy"] == pytest.approx(expected) and not summary.promoted
    assert found["prediction"].count("tails") > 0.95 * len(weights)
    assert summary.baseline["accuracy"] == pytest.approx(weights.count(9) * 9 / sum(weights))


def test_weighted_regression_has_the_metrics_of_scikit_learn(tmp_path):
    rows = [row | {"exposure": (1 + n % 7) / 1000} for n, row in enumerate(customers(400))]
    changes = ("task=regress", "data.label=monthly income", "data.weight=exposure", "data.id=code")
    summary = whole_run(settings_for(write_csv(tmp_path / "a.csv", rows), tmp_path / "s", *changes))
    found = pq.read_table(summary.predictions).to_pydict()
    given = found["label"], found["prediction"]
    weights = {"sample_weight": [rows[int(code)]["exposure"] for code in found["id"]]}
    expected = {
        "r2": metrics.r2_score(*given, **weights),
        "rmse": metrics.root_mean_squared_error(*given, **weights),
        "mae": metrics.mean_absolute_error(*given, **weights),
    }
    assert summary.metrics == pytest.approx(expected, rel=1e-4)

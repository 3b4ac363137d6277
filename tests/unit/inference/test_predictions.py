"""Predicting users' tables, in the pipeline and from Python."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

import tpuflow
from support.command import benchmark
from support.data import customers, write_csv
from support.families import family
from support.language import write_jsonl
from support.runs import launched, settings_for, whole_run
from tpuflow.core.errors import InputError

TABLE = ("data.id=code", "train.steps=300", "checkpoint.every_steps=300", "train.batch_size=64")
NEW = customers(30, 1000)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    source = write_csv(folder / "a.csv", customers(800))
    return whole_run(settings_for(source, folder / "storage", *TABLE, "data.label=plan"))


def predicted(trained, source, *changes, run_id="one"):
    own = (f"predict.source={source}", f"predict.model={trained.model}", "data.id=code", *changes)
    return whole_run(settings_for("", source.parent / "storage", *own), "predict", run_id)


def test_raw_files_in_any_order_with_bad_rows_and_columns_passed_through(trained, tmp_path):
    rows = [
        {"Note": f"0{n}", "score": n} | dict(reversed(row.items())) for n, row in enumerate(NEW)
    ]
    rows[3]["age"], rows[4]["city"] = "old", "Atlantis"
    result = predicted(trained, write_csv(tmp_path / "new.csv", rows), "predict.columns=Note,score")
    found = pq.read_table(result.predictions).to_pylist()
    assert [(r["id"], r["label"], r["Note"], r["input_score"]) for r in found] == [
        (row["code"], row["plan"], row["Note"], str(row["score"])) for row in rows
    ]
    assert [n for n, row in enumerate(found) if row["error"] or not row["prediction"]] == [3]
    assert "its age is 'old'" in found[3]["error"] and result.rows == {"predict": 30, "rejected": 1}
    assert sum(row["prediction"] == row["label"] for row in found) >= 27


def test_json_lines_hold_what_parquet_does_and_types_pass_through(trained, tmp_path):
    pq.write_table(
        pa.Table.from_pylist(NEW).drop_columns("plan"), source := tmp_path / "new.parquet"
    )
    table = pq.read_table(predicted(trained, source, "predict.columns=age").predictions)
    changes = ("predict.columns=age", "predict.format=jsonl")
    folder = predicted(trained, source, *changes, run_id="lines").predictions
    [file] = Path(folder).glob("part-*")
    assert list(map(json.loads, file.read_text().splitlines())) == table.to_pylist()
    assert table["age"].to_pylist() == [row["age"] for row in NEW]


def test_a_missing_column_is_named(trained, tmp_path):
    with pytest.raises(InputError, match="has no column city, which the model reads"):
        predicted(trained, write_csv(tmp_path / "new.csv", [{"age": 1, "monthly income": 2}]))


def test_incremental_runs_predict_each_file_once(trained, tmp_path):
    def ids(run_id):
        result = predicted(trained, tmp_path / "in", "predict.incremental=true", run_id=run_id)
        files = sorted(Path(result.predictions).glob("*.parquet"))
        return [int(code) for file in files for code in pq.read_table(file)["id"].to_pylist()]

    write_csv(tmp_path / "in/a.csv", customers(3))
    assert ids("first") == [0, 1, 2]
    assert ids("second") == [] == launched
    write_csv(tmp_path / "in/b.csv", customers(2, 10))
    assert ids("third") == ids("third") == [10, 11] and ids("first") == [0, 1, 2]
    write_csv(tmp_path / "in/a.csv", customers(1, 20))
    assert ids("fourth") == [20]
    (tmp_path / "in/a.csv").write_text("code,age,city,monthly income\n30,old,x,1\n")
    (tmp_path / "in/b.csv").unlink()
    assert ids("bad") == [30] and ids("third") == [10, 11]
    (tmp_path / "in/a.csv").write_text("code,age,city,monthly income\n")
    assert ids("quiet") == []


def test_three_lines_of_python_give_the_pipelines_answers(trained, tmp_path):
    source = write_csv(tmp_path / "new.csv", NEW)
    expected = pq.read_table(predicted(trained, source).predictions)
    model = tpuflow.load_model(Path(trained.model).parent, {"data.id": "code"})
    for rows in (source, NEW, pa.Table.from_pylist(NEW)):
        assert model.predict(rows).drop_columns("score").equals(expected.drop_columns("score"))
    vectors = tpuflow.load_model(trained.model, {"predict.output": "embedding"}).predict(NEW)
    points, is_gold = (
        np.array(vectors["prediction"].to_pylist()),
        [r["plan"] == "Gold" for r in NEW],
    )
    assert points.shape == (30, 128) and metrics.silhouette_score(points, is_gold) > 0.1


@pytest.mark.full
def test_regression_has_the_metrics_of_scikit_learn(tmp_path):
    rows = [row | {"fee": 1e6 + row["monthly income"] * len(row["city"])} for row in customers(800)]
    changes = ("task=regress", "data.label=fee", "data.ignore=plan", "predict.columns=fee")
    result = whole_run(
        settings_for(write_csv(tmp_path / "a.csv", rows), tmp_path / "s", *TABLE, *changes)
    )
    table = pq.read_table(result.predictions)
    pair = list(map(float, table["fee"].to_pylist())), table["prediction"].to_pylist()
    scores = metrics.r2_score, metrics.root_mean_squared_error, metrics.mean_absolute_error
    assert list(result.metrics.values()) == pytest.approx(
        [score(*pair) for score in scores], rel=1e-4
    )
    assert result.metrics["r2"] > 0.95 and table["label"].to_pylist() == pair[0]


@pytest.mark.full
def test_each_row_is_there_once_on_any_slice_and_through_kills():
    assert benchmark("exactly_once.py", "2", "1001")["kills"] == 2


@pytest.mark.parametrize("name", ["mlp", pytest.param("decoder", marks=pytest.mark.full)])
def test_rows_in_memory_are_predicted_with_no_file_touched(name, tmp_path, monkeypatch):
    source, changes = family(name, tmp_path)
    result = whole_run(settings_for(source, tmp_path / "s", *changes, "train.steps=1"))
    rows = customers(3) if name == "mlp" else [{"prompt": "1+1="}]
    model = tpuflow.load_model(result.model, {"predict.max_new_tokens": 2})
    expected = model.predict(write_jsonl(tmp_path / "new.jsonl", rows))
    model.predict(rows)  # which imports what it needs
    shutil.rmtree(tmp_path / "s")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "none"))
    touched, listening = [], [True]
    events = ("open", "os.mkdir", "os.scandir", "os.listdir")
    sys.addaudithook(lambda event, args: listening and event in events and touched.append(args[0]))
    found = model.predict(rows)
    listening.clear()
    assert found.drop_columns("id") == expected.drop_columns("id")
    assert not [path for path in touched if not str(path).startswith(("/proc", "/sys"))]

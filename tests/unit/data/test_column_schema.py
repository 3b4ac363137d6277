"""Each column is read in one way, in every file and format, in training and in prediction."""

import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.data import csv_text, customers
from support.runs import LEARNER, prepared_run, rows_of, settings_for, whole_run
from tpuflow import load_model
from tpuflow.core import columns
from tpuflow.core.errors import InputError
from tpuflow.core.schema import CATEGORIES, NUMBERS
from tpuflow.data import file_parts
from tpuflow.data.table import survey

TINY = ("model.options={width: 4, depth: 1}", "train.steps=2")
GERMAN = str.maketrans(".,", ",.")


def save(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        path.write_text(csv_text(rows, **options))
    return path


def labelled(**values):
    count = len(next(iter(values.values())))
    own = ({name: cells[n] for name, cells in values.items()} for n in range(count))
    return [{"n": n, "label": "ab"[n % 2]} | row for n, row in enumerate(own)]


def prepared(source, *changes):
    return prepared_run(source, source.parent / f"{source.name}-storage", "data.id=n", *changes)


def cells_by_id(run, dataset):
    """Each row's label, numbers and categories, in the order of its id."""
    found, inputs = {}, dataset.preprocessing.row.inputs
    for split in dataset.splits:
        rows = rows_of(run, dataset, split)
        for at, row in enumerate(rows.to_pylist()):
            found[int(row["id"])] = {"label": row["label"]} | (row.get(f"input.{CATEGORIES}") or {})
            if column := inputs.get(NUMBERS):
                numbers = columns.to_numpy(rows, NUMBERS, column)[at].tolist()
                known = (None if np.isnan(number) else number for number in numbers)
                found[int(row["id"])] |= dict(zip(column.names, known, strict=True))
    return [found[key] for key in sorted(found)]


def read(source, name, *changes):
    return [row[name] for row in cells_by_id(*prepared(source, *changes))]


def model_of(source, *changes):
    summary = whole_run(settings_for(source, source.parent / "models", *TINY, *changes))
    return load_model(summary.model)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
@pytest.mark.parametrize("late", [False, True])
def test_decimal_commas_anywhere_decide_for_the_whole_column(tmp_path, monkeypatch, suffix, late):
    monkeypatch.setattr(file_parts, "PART_BYTES", 500 if late else 2**20)
    monkeypatch.setattr(survey, "PLACES", 1)
    cells = ["1,125", *["7"] * 600, "1,5", "2,25", "1,125"]
    source = save(tmp_path / f"a.{suffix}", labelled(x=cells), delimiter=",\t"[suffix == "tsv"])
    assert read(source, "x") == [1.125, *[7] * 600, 1.5, 2.25, 1.125]


@pytest.mark.parametrize(
    ("name", "cells", "separator", "first"),
    [
        ("a.csv", ["1.009", "7"], ",", 1.009),
        ("a.csv", ["1,009", "7"], ";", 1.009),
        ("a.csv", ["1,009", "7"], ",", 1009),
        ("a.csv", ["1.009", "1.234.567"], ",", 1009),
        ("a.jsonl", ["$1,009", "$7"], "", 1009),
        ("a.jsonl", [1.125, "2,5"], "", 1.125),
        ("a.jsonl", ["1,009", "7"], "", "nothing tells whether 1,009 in the column x"),
        ("a.csv", ["1,009", "2.5", "2,5"], ";", "beside 2.5 and 2,5"),
        ("a.csv", ["18.628", "12,5"], ",", "whether 18.628 in the column x .* beside 12,5"),
        ("a.csv", ["18.628", "12,5"], ";", 18628),
        ("a.csv", ["$1", "€2"], ",", "its x is '.*', and others are in"),
        ("a.csv", ["5%", "5%", "0.05"], ",", "its x is '0.05', and others are in %"),
        ("a.csv", ["1", "1e60"], ",", "its x, '1e60', is too large"),
    ],
)
def test_a_number_is_read_exactly_or_reported(tmp_path, name, cells, separator, first):
    source = save(tmp_path / name, labelled(x=cells * 40), delimiter=separator)
    if isinstance(first, str):
        with pytest.raises(InputError, match=first):
            prepared(source)
    else:
        assert read(source, "x")[0] == pytest.approx(first)


def test_the_fields_of_a_null_object_are_missing(tmp_path):
    rows = labelled(plane=[{"built": n} if n % 9 else None for n in range(60)])
    model = model_of(save(tmp_path / "a.jsonl", rows))
    null, empty = (model.predict([{"n": 1, "plane": it}]) for it in (None, {"built": None}))
    assert null == empty and null["error"].null_count == 1


def test_large_numbers_keep_their_differences(tmp_path):
    found = read(
        save(tmp_path / "a.csv", labelled(x=[1_700_000_000_000 + n for n in range(99)])), "x"
    )
    assert np.diff(found).tolist() == [1] * 98


@pytest.mark.full
def test_the_model_reads_each_column_as_it_was_taught(tmp_path):
    taught = labelled(
        flag=[n % 3 == 0 for n in range(99)],
        bit=[n % 2 for n in range(99)],
        zip=[f"{n % 4:03}" for n in range(99)],
        x=[f"{n},5" for n in range(99)],
    )
    model = model_of(save(tmp_path / "a.csv", taught, delimiter=";"), "data.ignore=n")
    exact = {"flag": "True", "bit": 1, "zip": "002", "x": 1.125}

    def result(**changed):
        return model.predict([exact | changed]).to_pylist()[0]

    for name, same, other in [
        ("flag", 1, 0),
        ("bit", "true", "false"),
        ("zip", 2, 3),
        ("x", "1,125", 1125),
    ]:
        assert (
            result(**{name: same})["score"] == result()["score"] != result(**{name: other})["score"]
        )
    assert result(flag="yes")["score"] == result()["score"] == result(x="1.1250")["score"]
    assert result(zip="2.000000000")["score"] == result()["score"] == result(zip='="002"')["score"]
    for other in ({"x": {"$numberDouble": "1.5"}}, {"x": None, "y": 1.5}):
        errors = model.predict([exact, exact | other])["error"].to_pylist()
        assert errors[0] is None and "and no 'x'" in errors[1]
    assert "its x is '5%'" in result(x="5%")["error"]
    with pytest.raises(InputError, match=r"whether 1\.125 in the column x"):
        result(x="1.125")

    save(tmp_path / "new/1.jsonl", [exact])
    save(tmp_path / "new/2.jsonl", [{"X2" if k == "x" else k: v for k, v in exact.items()}])
    save(tmp_path / "new/3.jsonl", [exact | {"x": None}])
    errors = {row["id"]: row["error"] for row in model.predict(tmp_path / "new").to_pylist()}
    assert "it has 'x2', and no 'x'" in errors.pop("2.jsonl:1") and not any(errors.values())


def test_a_field_that_one_training_file_renames_is_warned_of(tmp_path):
    rows = labelled(x=range(99), y=range(99))
    save(tmp_path / "data/1.jsonl", rows[:50])
    save(tmp_path / "data/2.jsonl", [row | {"z": row.pop("y")} for row in rows[50:]])
    dataset = prepared(tmp_path / "data")[1]
    assert dataset.preprocessing.row.inputs[NUMBERS].names == ("x",)
    assert "y is not in every file" in dataset.card.warnings[0]


def test_typed_text_stays_as_typed_and_csv_names_its_way_out(tmp_path):
    names = ["None", "NA", "007"] * 30
    rows = [{"n": n, "label": name, "country": name} for n, name in enumerate(names)]
    for source in (save(tmp_path / "a.jsonl", rows), save(tmp_path / "a.parquet", rows)):
        assert read(source, "label") == names and read(source, "country")[1] == "na"
    with pytest.raises(InputError, match=r"label is 'NA', which counts as missing .*data\.missing"):
        prepared(source := save(tmp_path / "a.csv", rows))
    assert read(source, "label", "data.missing=[]") == names


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_the_spellings_of_a_missing_value_can_be_named(tmp_path, name):
    source = save(tmp_path / name, labelled(x=[1.5, -999.0, 2.0] * 30, c=["NA", "-", "b"] * 30))
    found = cells_by_id(*prepared(source, "data.missing=[-999, '-']"))[:3]
    assert [(row["x"], row["c"]) for row in found] == [(1.5, "na"), (None, None), (2, "b")]


def test_only_ids_are_left_out_as_ids(tmp_path):
    values = random.Random(0).sample(range(10**4), 99)
    used = dict.fromkeys(("amount_paid", "bid", "lipid"), values) | {"index": [1, 2, 3] * 33}
    ids = {"customer_id": values, "CustomerId": values, "rowid": values, "tid": range(99)}
    dataset = prepared(save(tmp_path / "a.csv", labelled(**used, **ids)))[1]
    assert set(dataset.preprocessing.row.inputs[NUMBERS].names) == set(used)


@pytest.mark.parametrize(("late", "kind"), [(2.5, pa.float64()), ("007", pa.string())])
def test_a_late_value_of_another_kind_is_passed_through(tmp_path, monkeypatch, late, kind):
    monkeypatch.setattr(survey, "PLACES", 1)
    save(tmp_path / "new/1.jsonl", labelled(x=[1, 2], note=[3, 4]))
    save(tmp_path / "new/2.jsonl", labelled(x=[1], note=[late]))
    changes = (*TINY, f"predict.source={tmp_path}/new", "predict.columns=note")
    source = save(tmp_path / "a.csv", labelled(x=range(99)))
    found = pq.read_table(whole_run(settings_for(source, tmp_path / "s", *changes)).predictions)
    assert found["note"].type == kind and found["note"][2].as_py() == late
    assert not found["prediction"].null_count
    with pytest.raises(InputError, match="no row has 'nope'"):
        whole_run(settings_for(source, tmp_path / "t", *changes, "predict.columns=nope"))


@pytest.mark.full
def test_spellings_of_a_class_are_merged_unless_case_may_matter(tmp_path):
    def rows(*labels):
        return [{"n": n, "x": n % 2, "label": name} for n, name in enumerate(labels * 50)]

    source = save(tmp_path / "a.csv", rows("Yes", "No", "yes", "no", "Yes", "No"))
    changes = ("data.ignore=n", "train.steps=60", "train.learning_rate=0.03")
    summary = whole_run(settings_for(source, tmp_path / "s", *changes))
    found = pq.read_table(summary.predictions)
    assert summary.metrics["accuracy"] == 1 and found["label"] == found["prediction"]
    assert set(found["label"].to_pylist()) == {"Yes", "No"}
    with pytest.raises(InputError, match=r"'CO' and 'Co' .* spell them alike.*data\.categories"):
        prepared(source := save(tmp_path / "b.csv", rows("CO", "Co", "Fe")))
    assert prepared(source, "data.categories=label")[1].preprocessing.classes == ("CO", "Co", "Fe")


def test_a_class_does_not_vanish_among_the_rejected_rows(tmp_path):
    rows = labelled(x=range(1000)) + [
        {"n": 1000 + n, "label": "fraud", "x": ">5"} for n in range(9)
    ]
    with pytest.raises(InputError, match="9 of the 9 rows of the class 'fraud'"):
        prepared(save(tmp_path / "a.csv", rows))


@pytest.mark.full
def test_a_file_with_no_header(tmp_path):
    rows = [{key: row[key] for key in ("monthly income", "age", "plan")} for row in customers(99)]
    (source := tmp_path / "a.tsv").write_text(csv_text(rows, delimiter="\t").partition("\n")[2])
    for change in ("data.label=plan", "model.name=dlrm"):
        with pytest.raises(InputError, match=r"header is missing.*data\.columns"):
            prepared_run(source, tmp_path / "s", change)
    with pytest.raises(InputError, match=r"3 cells, and data\.columns names 2"):
        prepared_run(source, tmp_path / "s", "data.columns=a,b")
    save(tmp_path / "new/named.csv", rows[:2])
    (tmp_path / "new/unlabelled.tsv").write_text("1500.5\t41\n")
    changes = (
        "data.columns=monthly income,age,plan",
        "data.label=plan",
        f"predict.source={tmp_path}/new",
    )
    summary = whole_run(settings_for(source, tmp_path / "t", *LEARNER, *changes))
    assert sum(summary.rows.values()) == 99 + 3 and not summary.warnings


@st.composite
def tables(draw):
    """A table, and the ways to save it."""
    rng, count = random.Random(draw(st.integers(0, 99))), 60
    scale, places = draw(st.sampled_from([9, 5000, 10**7])), draw(st.integers(0, 4))
    words = draw(
        st.lists(st.text('abü,;"\n ', min_size=1).map("k{}k".format), min_size=1, max_size=4)
    )

    def sometimes(values):
        return [None if rng.random() < 0.1 else value for value in values]

    return labelled(
        x=sometimes(round(rng.uniform(-scale, scale), places) for _ in range(count)),
        kind=sometimes(rng.choices(words, k=count)),
        flag=sometimes(rng.random() < 0.5 for _ in range(count)),
    ), places


@settings(max_examples=60)
@given(
    tables(),
    st.sampled_from(["csv", "jsonl", "parquet"]),
    st.sampled_from([",", ";", "\t"]),
    st.sampled_from(["", ","]),
    st.booleans(),
    st.sampled_from(["", "NA", "null"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_a_table_in_any_convention_gives_the_same_rows_or_a_refusal(
    tmp_path_factory, table, suffix, separator, thousands, is_german, missing, encoding
):
    def spelled(value):
        if isinstance(value, float):
            text = f"{value:{thousands}.{places}f}"
            return text.translate(GERMAN) if is_german else text
        return missing if value is None and suffix == "csv" else value

    (rows, places), folder = table, tmp_path_factory.mktemp("table")
    # With no decimals, or three, a comma file from Germany cannot be told from one from Ohio.
    is_german &= separator == ";" or suffix != "csv" or places not in (0, 3)
    is_german &= not (thousands and places == 0 and separator != ";") and not (
        thousands and places == 0 and suffix != "csv"
    )
    thousands = "" if places == 0 and separator == ";" and not is_german else thousands
    written = [{name: spelled(value) for name, value in row.items()} for row in rows]
    source = save(folder / f"a.{suffix}", written, delimiter=separator)
    if suffix == "csv":
        with open(source, newline="") as file:
            source.write_bytes(file.read().encode(encoding))
    try:
        found = cells_by_id(*prepared(source))
    except InputError as error:
        assert "decimals or thousands" in str(error) and places in (0, 3)
        return
    for row, cells in zip(rows, found, strict=True):
        flag = None if row["flag"] is None else str(row["flag"]).lower()
        assert (cells["label"], cells["kind"], cells["flag"]) == (row["label"], row["kind"], flag)
        assert cells["x"] == (None if row["x"] is None else np.float32(row["x"]))


def test_a_file_of_another_program_does_not_decide_for_a_german_one(tmp_path):
    rows = labelled(km=["1.732", "613"] * 40, kg=["1,5"] * 80, tariff=["1.10", "2.20"] * 40)
    save(tmp_path / "data/de.csv", rows[:60], delimiter=";")
    save(tmp_path / "data/us.csv", [row | {"km": "613.0", "kg": "1.5"} for row in rows[60:]])
    assert read(tmp_path / "data", "km", "data.categories=tariff")[:2] == [1732, 613]


def test_a_column_of_unknown_categories_is_warned_of(tmp_path):
    source = save(tmp_path / "a.csv", labelled(flag=["true", "false"] * 40))
    new = save(tmp_path / "new.csv", labelled(flag=["WAHR", "FALSCH"]))
    summary = whole_run(settings_for(source, tmp_path / "s", *TINY, f"predict.source={new}"))
    assert any("100% of the values of flag, such as 'wahr'" in text for text in summary.warnings)

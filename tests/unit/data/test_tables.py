"""Tables as people save them, and what is made of their columns."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.data import CITIES, csv_text, customers, write_csv
from support.runs import ids_by_split, prepared_run, rows_of
from tpuflow.core import columns
from tpuflow.core.errors import InputError
from tpuflow.core.schema import CATEGORIES, NUMBERS, ColumnSchema
from tpuflow.data import file_parts, process_pool
from tpuflow.data.formats import delimited
from tpuflow.data.formats.contract import Opened
from tpuflow.data.table.cells import Cells

ROWS = customers(200)
CLEAN = csv_text(ROWS)
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def prepared(source, *changes):
    return prepared_run(source, Path(source).parent / "storage", "data.label=plan", *changes)


def content_of(run, dataset):
    """Return each row's split, label, numbers and categories, by its id without the file."""
    found = {}
    for split in dataset.splits:
        rows = rows_of(run, dataset, split)
        numbers = columns.to_numpy(rows, NUMBERS, dataset.preprocessing.row.inputs[NUMBERS])
        for row, own in zip(rows.to_pylist(), np.nan_to_num(numbers, nan=-1).tolist(), strict=True):
            found[row["id"].rpartition(":")[2]] = (
                split,
                row["label"],
                own,
                row[f"input.{CATEGORIES}"],
            )
    return found


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return content_of(*prepared(write_csv(tmp_path_factory.mktemp("clean") / "a.csv", ROWS)))


def spelled(income, **options):
    rows = [row | {"monthly income": income(row["monthly income"])} for row in ROWS]
    return csv_text(rows, **options)


def parquet(table):
    pq.write_table(table, content := io.BytesIO(), row_group_size=30)
    return content.getvalue()


def zipped(text):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("a.csv", text)
        archive.writestr("__MACOSX/._a.csv", b"\0")
    return content.getvalue()


GERMAN = str.maketrans(".,", ",.")
FORMS = {
    "byte-order mark.csv": CLEAN.encode("utf-8-sig"),
    "utf-16.txt": csv_text(ROWS, delimiter="\t").encode("utf-16"),
    "utf-16 without a mark.csv": CLEAN.encode("utf-16-be"),
    "windows.csv": CLEAN.encode("cp1252"),
    "crlf.CSV": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "tabs.tsv": csv_text(ROWS, delimiter="\t"),
    "bars.csv": csv_text(ROWS, delimiter="|", quoting=1),
    "decimal commas.csv": spelled(lambda n: str(n).replace(".", ","), delimiter=";"),
    "german thousands.csv": spelled(lambda n: f"{n:,.2f} €".translate(GERMAN), delimiter=";"),
    "dollars.csv": spelled("${:,.2f}".format),
    "declared separator.csv": "sep=;\n" + csv_text(ROWS, delimiter=";"),
    "title.csv": "Customers, December\n\n" + CLEAN,
    "padded title.csv": "Customers,,,,\nMade by,us,,,\n,,,,\n" + CLEAN,
    "empty rows.csv": csv_text(ROWS, lineterminator="\n\n,,,,\n"),
    "trailing separator.csv": csv_text(ROWS, lineterminator=",\n"),
    "headers.csv": " CODE ,Monthly_Income, Age,City ,PLAN\n" + CLEAN.partition("\n")[2],
    "joined files.csv": csv_text(ROWS[:90]) + csv_text(ROWS[90:]),
    "column order.csv": csv_text([dict(reversed(row.items())) for row in ROWS]),
    "index.csv": csv_text([{"": n} | row for n, row in enumerate(ROWS)]),
    "exported on.csv": csv_text([row | {"exported": "28.03.2024"} for row in ROWS]),
    "words for missing.csv": csv_text([row | {"age": row["age"] or "N/A"} for row in ROWS]),
    "a.csv.gz": gzip.compress(CLEAN.encode()),
    "a.csv.bz2": bz2.compress(CLEAN.encode(), 1),
    "a.csv.xz": lzma.compress(CLEAN.encode()),
    "a.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "a.csv.zip": zipped(CLEAN),
    "a.jsonl": LINES.replace("\n", "\n\n").replace(' "age": null,', ""),
    "one odd name.jsonl": LINES.replace('"city"', '"City"', 1),
    "array.json": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"data": ROWS}),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.parquet": parquet(pa.Table.from_pylist(ROWS)),
    "a.parquet.gz": gzip.compress(parquet(pa.Table.from_pylist(ROWS))),
}


def save(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_a_clean_file_gives_its_values(clean):
    for number, row in enumerate(ROWS, 1):
        numbers = [row["age"] or -1, pytest.approx(row["monthly income"])]
        assert clean[str(number)][1:] == (row["plan"], numbers, {"city": row["city"].lower()})
    assert 140 < sum(split == "train" for split, *_ in clean.values()) < 180


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_files_rows_and_splits(clean, tmp_path, name):
    assert content_of(*prepared(save(tmp_path / name, FORMS[name]))) == clean


@pytest.mark.parametrize(
    "name", ["crlf.CSV", "padded title.csv", "a.jsonl", "a.parquet", "array.json"]
)
def test_a_large_file_is_cut_between_rows(clean, tmp_path, monkeypatch, name):
    monkeypatch.setattr(file_parts, "PART_BYTES", 301)
    run, dataset = prepared(save(tmp_path / name, FORMS[name]))
    assert content_of(run, dataset) == clean
    assert (len(dataset.splits["train"]) > 5) == (name != "array.json")


def test_processes_give_what_threads_give(clean, tmp_path, monkeypatch):
    monkeypatch.setattr(process_pool, "PROCESS_BYTES", 0)
    monkeypatch.setattr(process_pool, "NATIVE_THREADS", 1)
    monkeypatch.setattr(file_parts, "MAX_PART_FILES", 1)
    write_csv(tmp_path / "data/a.csv", ROWS[:100])
    write_csv(tmp_path / "data/b.csv", ROWS[100:])
    found = content_of(*prepared(tmp_path / "data", "data.id=code"))
    assert {str(int(code) + 1): row[1:] for code, row in found.items()} == {
        number: row[1:] for number, row in clean.items()
    }
    assert "00007" in found


@given(
    st.lists(
        st.lists(st.text('ab,;"\n\t', min_size=1).map("x{}".format), min_size=3, max_size=3),
        min_size=1,
    ),
    st.sampled_from(",;\t"),
    st.integers(40, 200),
)
def test_what_the_csv_module_writes_comes_back_however_it_is_cut(cells, separator, size):
    rows = [dict(zip("pqr", row, strict=True)) for row in cells]
    file = io.BytesIO(csv_text(rows, delimiter=separator).encode())
    size = max(size, 3 * max(len("".join(row)) for row in cells))
    batches = [
        b
        for cut in list(delimited.cuts(Opened(file), size))
        for b in delimited.batches(Opened(file, cut=cut))
    ]
    found = {b.first + at: row for b in batches for at, row in enumerate(b.records())}
    assert found == dict(enumerate(rows, 1))


@pytest.mark.parametrize(
    ("text", "mark", "number"),
    [
        ("1,234", ".", 1234),
        ("1,234", ",", 1.234),
        ("1.234", ",", 1234),
        ("0.234", ",", 0.234),
        ("1 234,5", ",", 1234.5),
        ("12,34,567.5", ".", 1234567.5),
        ("(12.5)", ".", -12.5),
        ("\u22123e2", ".", -300),
        ("7%", ".", 7),
        ("5'11", ".", np.nan),
        ("7 12 1", ".", np.nan),
        ("1.2.3", ".", np.nan),
    ],
)
def test_spellings_of_numbers(text, mark, number):
    np.testing.assert_equal(Cells(pa.array([text]), ColumnSchema(decimal=mark)).numbers, [number])


def test_a_stray_quote_does_not_hold_up_the_cuts():
    file = io.BytesIO(b"x,y\n" + b"1,a\n" * 30 + b'"2,a\n' + b"3,a\n" * 30)
    cuts = list(itertools.islice(delimited.cuts(Opened(file), 50), 99))
    assert sum(len(b) for cut in cuts for b in delimited.batches(Opened(file, cut=cut))) == 61


def test_folders_give_splits_and_columns(tmp_path):
    for number, month in enumerate(("month=jan", "month=feb")):
        write_csv(tmp_path / "data" / month / "train_log_train.csv", customers(50, 100 * number))
        write_csv(tmp_path / "data" / month / "train_log_test.csv", customers(7, 900 + 9 * number))
    _, dataset = prepared(tmp_path / "data")
    assert dataset.rows("test") == 14 and ("feb", "jan") in dataset.preprocessing.vocabularies


def test_a_first_field_called_items_is_no_wrapper(tmp_path):
    source = save(tmp_path / "a.jsonl", LINES.replace("{", '{"items": [{}], '))
    assert len(content_of(*prepared(source))) == 200


def test_one_odd_value_among_lists_is_one_bad_row(tmp_path):
    rows = [{"e": [n, 1.5] if n != 4 else "", "plan": n % 2} for n in range(200)]
    _, dataset = prepared(save(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows))))
    assert dataset.card.rejected == (("a.jsonl:5", "its e is no list of 2 numbers"),)


def test_another_code_page_can_be_named(tmp_path):
    rows = [row | {"city": ["Москва", "Омск"][n % 2]} for n, row in enumerate(ROWS)]
    source = save(tmp_path / "a.csv", csv_text(rows).encode("cp1251"))
    with pytest.raises(InputError, match=r"set data\.encoding"):
        prepared(source)
    _, dataset = prepared(source, "data.encoding=cp1251")
    assert dataset.preprocessing.vocabularies == (("москва", "омск"),)


def test_bad_rows_are_listed_and_spoil_no_others(tmp_path):
    bad = {
        "1,2,3": "3 cells",
        '1,"2,3,x,Gold': "no number",
        "1,much,3,x,Gold": "'much'",
        "1,2,3,x,NA": "counts as missing",
        "1,2,3," + "x" * 2**24 + ",Gold": "over 16,777,216 characters",
    }
    text = csv_text(ROWS[:100]) + "\n".join(bad) + "\n" + csv_text(ROWS[100:]).partition("\n")[2]
    with pytest.raises(InputError, match=r"5 of 205 rows cannot be used(.|\n)*a\.csv:101: "):
        prepared(source := save(tmp_path / "a.csv", text))
    run, dataset = prepared(source, "data.max_rejected_share=0.03")
    assert sorted(map(int, content_of(run, dataset))) == [*range(1, 101), *range(106, 206)]
    listed = max(tmp_path.glob("storage/datasets/*/rejected.jsonl")).read_text().splitlines()
    for number, (line, reason) in enumerate(
        zip(map(json.loads, listed), bad.values(), strict=True), 101
    ):
        assert line["id"] == f"a.csv:{number}" and reason in line["error"]


def test_a_damaged_file_weighs_as_much_as_its_bytes(tmp_path):
    write_csv(tmp_path / "data/a.csv", customers(1000))
    save(tmp_path / "data/b.parquet", b"PAR1")
    assert "damaged" in dict(prepared(tmp_path / "data")[1].card.rejected)["b.parquet"]
    save(tmp_path / "data/b.parquet", b"PAR1" * 5000)
    with pytest.raises(InputError, match=r"files with 3\d\.\d% of the bytes"):
        prepared(tmp_path / "data")


def test_statistics_come_from_train_alone_and_the_card_tells_the_rest(tmp_path):
    write_csv(tmp_path / "data/train.csv", ROWS)
    strange = [row | {"age": 900, "city": "Atlantis"} for row in customers(20, 500)]
    write_csv(tmp_path / "data/test.csv", strange + ROWS[:3])
    _, dataset = prepared(tmp_path / "data", "data.validation_share=0")
    learnt, card = dataset.preprocessing, dataset.card
    ages = [row["age"] for row in ROWS if row["age"]]
    assert (learnt.scales[NUMBERS].mean[0], learnt.scales[NUMBERS].deviation[0]) == pytest.approx(
        (np.mean(ages), np.std(ages))
    )
    assert learnt.vocabularies == (tuple(sorted(city.lower() for city in CITIES)),)
    assert dataset.rows("test") == 20 and card.warnings[0].startswith("3 rows are left out")
    assert card.classes["train"]["Gold"] == sum(row["plan"] == "Gold" for row in ROWS)
    assert card.columns["age"] == f"numbers from {min(ages)} to {max(ages)}, 14.5% missing"
    assert "code" in card.left_out and not card.repeated_id


def test_an_id_that_several_rows_have_is_warned_of(tmp_path, capsys):
    prepared(write_csv(tmp_path / "a.csv", ROWS), "data.id=code")
    assert "several rows" not in capsys.readouterr().err
    prepared(write_csv(tmp_path / "b.csv", ROWS + ROWS[::-1]), "data.id=code")
    assert "data.id: several rows have the id" in capsys.readouterr().err


def test_splits_hold_whatever_is_read_and_however_the_source_grows(tmp_path):
    before = ids_by_split(*prepared(source := write_csv(tmp_path / "a.csv", ROWS)))
    assert ids_by_split(*prepared(source, "data.ignore=city", "data.categories=age")) == before
    after = ids_by_split(*prepared(write_csv(source, customers(260))))
    assert all(after[split][: len(ids)] == ids for split, ids in before.items())


def test_a_table_of_few_different_rows_fills_every_split(tmp_path):
    source = write_csv(tmp_path / "a.csv", [{"x": n % 2, "plan": n % 2} for n in range(400)])
    assert len(prepared(source)[1].splits) == 3


def test_a_glob_takes_what_it_matches(tmp_path):
    for name in ("2024/a.csv", "2025/x/b.csv", "2025/c.tsv", "old/d.csv"):
        write_csv(tmp_path / "data [1]" / name, ROWS)
    ids = ids_by_split(
        *prepared_run(tmp_path / "data [1]/202?/**/*.csv", tmp_path / "s", "data.label=plan")
    )
    assert {name.partition(":")[0] for name in ids["train"]} == {"2024/a.csv", "2025/x/b.csv"}


@pytest.mark.parametrize(
    ("content", "changes", "message"),
    [
        (CLEAN, ("data.label=plann",), "Did you mean 'plan'"),
        (CLEAN, ("data.label=",), "name the column to learn, of code"),
        (CLEAN, ("data.label=monthly income",), "Set task to regress"),
        (CLEAN, ("task=regress",), "its plan is '.*', which is no number"),
        (CLEAN, ("model.name=cnn",), "cnn reads one image"),
        (CLEAN, ("data.ignore=age,city,monthly income",), "no column is fit"),
        (CLEAN.replace("age", "City", 1), (), "two of its columns are called 'city'"),
        (spelled(lambda n: f"{n + 1000:,.0f}", delimiter="\t"), (), "decimals or thousands"),
        (b"\xd0\xcf\x11\xe0", (), "Excel workbook"),
        ("", (), "no row"),
        (",".join(map(str, range(20_001))) + "\n", (), "over 20,000 columns"),
    ],
    ids=range(11),
)
def test_mistakes_are_named(tmp_path, content, changes, message):
    with pytest.raises(InputError, match=message):
        prepared(save(tmp_path / "a.csv", content), *changes)


@pytest.mark.parametrize("depth", [70, 100_000])
def test_deep_json_is_one_bad_row(tmp_path, depth):
    source = save(tmp_path / "a.jsonl", LINES + '{"a":' * depth + "1" + "}" * depth)
    assert prepared(source)[1].card.rejected == (
        ("a.jsonl:201", "it is nested more than 64 levels deep"),
    )


def test_a_list_of_numbers_may_be_called_text(tmp_path):
    rows = [{"text": [n, n % 3], "label": "ab"[n % 2]} for n in range(100)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    _, dataset = prepared_run(tmp_path / "a.parquet", tmp_path / "storage")
    assert dataset.preprocessing.row.inputs["text"].shape == (2,) and not dataset.card.columns


def test_joined_files_with_their_columns_in_other_orders_are_refused(tmp_path):
    text = csv_text(ROWS[:90]) + csv_text([dict(reversed(row.items())) for row in ROWS[90:]])
    with pytest.raises(InputError, match=r"Row 91 .* a header in another order"):
        prepared(save(tmp_path / "a.csv", text))


def test_two_stray_quotes_do_not_swallow_the_rows_between():
    text = 'x\tnote\n1\t"fragile\n' + "2\tbox\n" * 9 + '3\tpipe 12"\n'
    [batch] = delimited.batches(Opened(io.BytesIO(text.encode())))
    assert batch.content["note"].to_pylist() == ['"fragile', *["box"] * 9, 'pipe 12"']

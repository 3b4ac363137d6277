import datetime

import openpyxl
import pyarrow as pa
import pytest

from support.data import write_csv
from support.runs import prepared_run, rows_of
from tpuflow.core import columns
from tpuflow.core.errors import InputError
from tpuflow.core.schema import NUMBERS, TableSchema
from tpuflow.data.table import tags
from tpuflow.data.table.cells import Cells
from tpuflow.data.table.roles import rejecting
from tpuflow.inference.slices import Slicer

START = datetime.datetime(2026, 1, 1, 18, 30)


@pytest.mark.parametrize(
    "cell",
    [
        "a b,c",
        " a b; c; c",
        "a b|c|",
        "['a b', 'c']",
        "['a b' 'c']",
        '["a b","c"]',
        '{"a b",c}',
        ["a b", "c"],
    ],
)
def test_tags_as_programs_save_them(cell):
    cells = Cells(pa.array([cell, cell[:0], None]))
    found = tags.tags_in({"x": cells}, "", rejecting({}), {})
    assert columns.tag_lists(pa.chunked_array([found])).to_pylist() == [["a b", "c"], [], None]


def test_tags_from_columns_of_yes_and_no(tmp_path):
    rows = [{"x": n, "Is Hot": n % 2, "wet": "Yes" if n % 3 else "no"} for n in range(200)]
    rows[5]["wet"] = "maybe"
    changes = "task=tag", "data.label=[Is Hot, wet]", "data.id=x", "data.input=x"
    run, dataset = prepared_run(write_csv(tmp_path / "a.csv", rows), tmp_path / "s", *changes)
    train = rows_of(run, dataset, "train")
    for n, found in zip(train["id"].to_pylist(), columns.tag_lists(train["label"]), strict=True):
        assert found.as_py() == ["Is Hot"] * (int(n) % 2) + ["wet"] * bool(int(n) % 3)
    assert dataset.rejected == 1


@pytest.mark.parametrize(
    ("labels", "changes", "said"),
    [
        (["a b", "c"], ["task=tag"], "may be one tag or several"),
        (["[0, 1]", "[1, 1]"], ["task=tag"], "only 0 and 1"),
        (["['a']", "['a', 'b']"], [], "Set task to tag"),
        (["a", "b"], ["data.label=[label, x]"], "learns one column"),
        (["a", "b"], ["task_options.class_weights={c: 2}"], "no class 'c'"),
        (["a", "b"], ["task_options.class_weights={a: -2}"], "weights above 0"),
        (["a", "b", "c"], ["task_options.threshold=0.2"], "is for two classes"),
        (["a", "b", "c"], ["promote.metric=recall"], "there is no recall"),
        (["a", "b"], ["task_options.quantiles=0.9"], "is for the task regress"),
        (["a", "b"], ["train.augment=mixup"], "is for images"),
        (["a", "b"], ["train.augment=[crop, blur]"], "a list of crop"),
        (["a", "b"], ["train.patience=2", "data.validation_share=0"], "needs validation"),
        (["a", "b"], ["evaluate.by=region"], "evaluate.by: there is no column"),
        (["a", "b"], ["data.sheet=Sales"], "is for Excel workbooks"),
        (["a", "b"], ["data.manual_dir=/files"], "is for TFDS datasets"),
    ],
)
def test_refusals(tmp_path, labels, changes, said):
    rows = [{"x": n / 7, "label": labels[n % len(labels)]} for n in range(100)]
    with pytest.raises(InputError, match=said):
        prepared_run(write_csv(tmp_path / "a.csv", rows), tmp_path / "s", *changes)


@pytest.mark.parametrize("source", ["tfds:tpuflow.datasets.digits:Digits", "support.own:Squares"])
def test_a_sheet_is_refused_where_there_are_no_files(tmp_path, source):
    with pytest.raises(InputError, match=r"data\.sheet: is for files"):
        prepared_run(source, tmp_path, "data.sheet=Sales")


def dated_rows(spelling, days=200):
    moments = (START + datetime.timedelta(n % days) for n in range(200))
    rows = [{"id": n, "on": spelling(it), "label": n % 2} for n, it in enumerate(moments)]
    return [*rows, {"id": 200, "on": None, "label": 0}]


def assert_dates_are_read(source, *changes):
    run, dataset = prepared_run(source, source.parent / "s", "data.id=id", *changes)
    rows, inputs = rows_of(run, dataset, "train"), dataset.preprocessing.row.inputs
    numbers = columns.to_numpy(rows, NUMBERS, inputs[NUMBERS])
    for n, found, named in zip(rows["id"], numbers, rows["input.(categories)"], strict=True):
        if (n := int(n.as_py())) < 200:
            it = START + datetime.timedelta(n)
            days = (it - datetime.datetime(1970, 1, 1)) / datetime.timedelta(1)
            assert found == pytest.approx([days, it.day, 18.5])
            assert list(named.as_py().values()) == [f"{it:%a}".lower(), str(it.month)]
    assert not dataset.rejected and len(rows) > 140


@pytest.mark.parametrize(
    "form", ["%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d %b %Y %H:%M"]
)
def test_dates_in_any_spelling(tmp_path, form):
    assert_dates_are_read(write_csv(tmp_path / "a.csv", dated_rows(lambda it: f"{it:{form}}")))


def test_dates_that_may_start_with_either_are_refused(tmp_path):
    source = write_csv(tmp_path / "a.csv", dated_rows(lambda it: f"{it:%d/%m/%Y}", 12))
    with pytest.raises(InputError, match="the day or the month"):
        prepared_run(source, tmp_path / "s")


def test_a_workbook_with_two_sheets(tmp_path):
    book, rows = openpyxl.Workbook(), dated_rows(lambda it: it)
    book.active.append(["Notes on the next sheet"])
    sheet = book.create_sheet("Visits")
    for cells in (list(rows[0]), *(list(row.values()) for row in rows)):
        sheet.append(cells)
    book.save(source := tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=r"Sheet, Visits \(name one in data\.sheet"):
        prepared_run(source, tmp_path / "s")
    assert_dates_are_read(source, "data.sheet=visits")


def test_times_of_day_and_durations_are_hours():
    long, short = datetime.timedelta(hours=29.5), datetime.time(14, 30)
    for cell in (long, str(long), "1 days 05:30:00", "29:30", short, "14:30:00"):
        assert Cells(pa.array([cell])).numbers == (14.5 if "14" in str(cell) else 29.5)


@pytest.mark.parametrize(
    ("cells", "is_code", "first"),
    [
        (range(100), False, "under 20"),
        (range(100), True, "0"),
        ([f"{START + datetime.timedelta(n):%d/%m/%Y}" for n in range(100)], False, "2026-01"),
        ([f"{START + datetime.timedelta(9 * n):%d.%m.%Y}" for n in range(100)], False, "2026"),
    ],
)
def test_many_values_are_sliced(cells, is_code, first):
    rows = pa.table({"kept.x": [*map(str, cells), None]})
    slicer = Slicer("X", rows, TableSchema(), is_code)
    found = [slicer.values[at] for at in slicer.numbers(rows)]
    assert (found[0], found[-1]) == (first, "(missing)")
    assert found.count(first) == {"under 20": 20, "0": 1, "2026-01": 31, "2026": 41}[first]

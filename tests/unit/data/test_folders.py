"""Folders as Spark, pandas, BigQuery and people leave them, and files whatever they are called."""

import gzip
import json

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from support.data import csv_text, customers, write_csv
from support.language import sums
from support.runs import ids_by_split, prepared_run, rows_of, settings_for, whole_run
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.schema import CATEGORIES

ROWS = customers(120)
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def prepared(source, tmp_path, *changes):
    return prepared_run(source, tmp_path / "storage", "data.label=plan", *changes)


def values_in(run, dataset):
    rows = (row for split in dataset.splits for row in rows_of(run, dataset, split).to_pylist())
    return {row["id"]: {"plan": row["label"]} | row[f"input.{CATEGORIES}"] for row in rows}


def test_a_partitioned_folder_gives_the_rows_that_arrow_reads(tmp_path):
    groups = ["test", "control", None, "a/b c"]
    table = pa.Table.from_pylist([row | {"group": groups[n % 4]} for n, row in enumerate(ROWS)])
    pq.write_to_dataset(table, source := tmp_path / "data", partition_cols=["group", "plan"])
    pq.write_to_dataset(table, source / "_temporary/0", partition_cols=["group", "plan"])
    (source / "_SUCCESS").touch()
    run, dataset = prepared(source, tmp_path, "data.id=code")
    expected = pyarrow.dataset.dataset(source, partitioning="hive").to_table().to_pylist()
    found = {key: (row["group"], row["plan"]) for key, row in values_in(run, dataset).items()}
    assert found == {row["code"]: (row["group"], row["plan"]) for row in expected}
    assert dataset.rows("test") < 25


def test_a_partition_with_no_label_is_no_class_and_one_called_split_gives_splits(tmp_path):
    marked = (row | {"split": "train" if n > 9 else "test"} for n, row in enumerate(ROWS))
    table = pa.Table.from_pylist([*marked, ROWS[0] | {"plan": None, "split": "train"}])
    pq.write_to_dataset(table, tmp_path / "data", partition_cols=["split", "plan"])
    _, dataset = prepared(tmp_path / "data", tmp_path)
    assert dataset.preprocessing.classes == ("Gold", "basic")
    assert (dataset.rejected, dataset.rows("test")) == (1, 10) and "split" in dataset.card.left_out


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.full
def test_the_partition_that_a_source_names_is_a_column(tmp_path, name):
    content = LINES if "json" in name else csv_text(ROWS).encode()
    for day in (27, 28):
        storage.write(f"{tmp_path}/events/dt=2026-12-{day}/{name}", content)
        changes = (f"predict.source={tmp_path}/events/dt=2026-12-{day}/", "predict.columns=dt")
        source = write_csv(tmp_path / "a.csv", ROWS)
        settings = settings_for(source, tmp_path / "s", "data.label=plan", *changes)
        found = pq.read_table(whole_run(settings, run_id=str(day)).predictions)
        assert found["dt"].to_pylist() == [f"2026-12-{day}"] * len(ROWS)


@pytest.mark.parametrize("source", ["t", "t/data", "t/data/x=1", "t/**/*.csv", "."])
@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/00000000000000000000.json", "Delta Lake"),
        ("metadata/00001-a.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "Spark stream"),
    ],
)
def test_a_table_with_a_log_is_refused_by_name(tmp_path, source, log, kind):
    write_csv(tmp_path / "t/data/x=1/a.csv", ROWS)
    storage.write(f"{tmp_path}/t/{log}", b"{}")
    with pytest.raises(InputError, match=kind):
        prepared(tmp_path / source, tmp_path)


def test_exports_with_no_suffix_are_read_and_other_formats_refused(tmp_path):
    storage.write(f"{tmp_path}/data/export-000000000000", csv_text(ROWS[:60]).encode())
    storage.write(
        f"{tmp_path}/data/export-000000000001", gzip.compress(csv_text(ROWS[60:]).encode())
    )
    assert len(values_in(*prepared(tmp_path / "data", tmp_path))) == len(ROWS)
    storage.write(f"{tmp_path}/data/more.avro", b"Obj\x01")
    for source in ("data", "data/more.avro"):
        with pytest.raises(InputError, match="format Avro"):
            prepared(tmp_path / source, tmp_path)


@pytest.mark.parametrize("name", ["a", "a.dat", "a.txt", "a.csv", "a.json", "_a.log"])
@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_a_file_that_is_named_is_read_whatever_its_suffix(tmp_path, name, kind):
    pq.write_table(pa.Table.from_pylist(ROWS), source := tmp_path / name)
    content = {"csv": csv_text(ROWS).encode(), "jsonl": LINES, "parquet": source.read_bytes()}
    source.write_bytes(content[kind])
    found = values_in(*prepared(source, tmp_path, "data.id=code"))
    assert {key: row["plan"] for key, row in found.items()} == {r["code"]: r["plan"] for r in ROWS}


def test_chats_with_another_suffix_are_not_taken_for_plain_text(tmp_path):
    (tmp_path / "a.data").write_text("".join(json.dumps(row) + "\n" for row in sums(50)))
    _, dataset = prepared_run(tmp_path / "a.data", tmp_path / "s", "model.name=decoder")
    assert sum(map(dataset.source_rows, dataset.splits)) == 50


@pytest.mark.parametrize("changes", [(), ("data.splits.train=train",)])
def test_a_test_file_with_no_labels_is_left_out(tmp_path, changes):
    write_csv(tmp_path / "data/train.csv", ROWS)
    write_csv(tmp_path / "data/test.csv", [{k: row[k] for k in row if k != "plan"} for row in ROWS])
    run, dataset = prepared(tmp_path / "data", tmp_path, *changes)
    assert {name.partition(":")[0] for name in values_in(run, dataset)} == {"train.csv"}
    assert dataset.card.warnings == ("test.csv has no plan, so it is left out as unlabelled",)


def test_a_test_file_among_others_is_the_test_split(tmp_path):
    for number, name in enumerate(("jan", "feb", "test")):
        write_csv(tmp_path / f"data/{name}.csv", customers(40, 40 * number))
    found = ids_by_split(*prepared(tmp_path / "data", tmp_path))
    assert sorted(found["test"]) == sorted(f"test.csv:{n}" for n in range(1, 41))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_decoding_is_strict_however_late_the_first_other_byte(tmp_path, name):
    rows = [{"plan": "ab"[n % 2], "city": "x" * 999 if n < 1100 else "東京"} for n in range(1200)]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    (source := tmp_path / name).write_bytes(
        (lines if "json" in name else csv_text(rows)).encode("shift_jis")
    )
    line = "1,101" if "json" in name else "1,102"
    with pytest.raises(InputError, match=rf"{name}: line {line} has the byte 0x93.*data\.encoding"):
        prepared(source, tmp_path)
    _, dataset = prepared(source, tmp_path, "data.encoding=shift_jis")
    assert "東京" in dataset.preprocessing.vocabularies[0] and not dataset.rejected


def test_one_bad_byte_in_utf8_is_named_and_utf8_beats_a_named_code_page(tmp_path):
    (source := tmp_path / "a.csv").write_bytes(csv_text(ROWS).encode())
    assert (
        "zürich"
        in prepared(source, tmp_path, "data.encoding=cp1251")[1].preprocessing.vocabularies[0]
    )
    source.write_bytes(source.read_bytes().replace(b"00000", b"\xe9"))
    with pytest.raises(InputError, match="line 2 has the byte 0xe9"):
        prepared(source, tmp_path)

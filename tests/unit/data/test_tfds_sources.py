import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from sklearn.datasets import load_digits
from sklearn.preprocessing import StandardScaler

from support import builders
from support.command import ROOT
from support.language import write_jsonl
from support.runs import ids_by_split, prepared_run, rows_of
from tpuflow.core.columns import to_numpy
from tpuflow.core.errors import InputError
from tpuflow.core.schema import Preprocessing, Schema
from tpuflow.data import shard_writer
from tpuflow.data.preparing import DatasetOrder, prepare_dataset
from tpuflow.data.sources.contract import Request

BUILDER = f"tfds:{builders.__file__}:Measurements"
FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return tmp_path_factory.mktemp("storage")


def column(run, dataset, split, name):
    return to_numpy(rows_of(run, dataset, split), name, dataset.preprocessing.row.inputs[name])


def test_the_digits_are_those_of_scikit_learn(storage):
    run, dataset = prepared_run("tfds:tpuflow.datasets.digits:Digits", storage)
    ink = np.round(column(run, dataset, "test", "image") / 255 * 16).reshape(-1, 64)
    labels = map(int, rows_of(run, dataset, "test")["label"].to_pylist())
    digits = load_digits()
    expected = zip(digits.target[::5].tolist(), digits.data[::5].tolist(), strict=True)
    assert sorted(zip(labels, ink.tolist(), strict=True)) == sorted(expected)
    assert dataset.rows("train") + dataset.rows("validation") == 1437


def test_numbers_are_scaled_by_the_train_split_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer, "MAX_BLOCK_ROWS", 100)
    run, dataset = prepared_run(BUILDER, tmp_path)
    reference = StandardScaler().fit(column(run, dataset, "train", "body/size").astype(float))
    scale = dataset.preprocessing.scales["body/size"]
    np.testing.assert_allclose(scale.mean, reference.mean_, rtol=1e-12)
    np.testing.assert_allclose(scale.deviation, reference.scale_, rtol=1e-7)
    assert dataset.preprocessing.classes == ("odd", "even")


def test_slices_keep_each_rows_id(storage):
    slices = ("data.splits.train=train[:60%]", "data.splits.validation=train[60%:80%]")
    ids = ids_by_split(*prepared_run(BUILDER, storage, *slices, "data.splits.test=train[-10:]"))
    assert ids["train"] == [f"train:{index}" for index in range(900)]
    left_out = {f"train:{index}" for index in range(900, 1200)} ^ set(ids["validation"])
    assert len(left_out) == 6  # which in float32 equal a row of train
    assert ids["test"] == [f"train:{index}" for index in range(1490, 1500)]


def check_prepared_folder(tmp_path, file_format):
    builder = builders.Measurements(data_dir=tmp_path / "tfds", file_format=file_format)
    builder.download_and_prepare()
    run, dataset = prepared_run(f"tfds:{tmp_path}/tfds", tmp_path / "storage", "data.id=serial")
    rows, sizes = rows_of(run, dataset, "test"), column(run, dataset, "test", "body/size")
    expected = {row["serial"]: row for row in builders.measurements("test")}
    assert sorted(rows["id"].to_pylist()) == sorted(expected)
    for row, size in zip(rows.select(["id", "label"]).to_pylist(), sizes, strict=True):
        assert row["label"] == expected[row["id"]]["kind"]
        np.testing.assert_array_equal(size, expected[row["id"]]["body"]["size"].astype("float32"))
    shard = next(Path(builder.data_dir).glob("*-train.*"))
    shard.write_bytes(shard.read_bytes()[:-2000])
    with pytest.raises(InputError, match=f"{shard.name} is missing or damaged"):
        prepared_run(f"tfds:{tmp_path}/tfds", tmp_path / "storage")


def test_a_prepared_folder(tmp_path):
    check_prepared_folder(tmp_path, "array_record")


def test_a_prepared_folder_in_parquet(tmp_path, monkeypatch):
    adapter = tfds.core.file_adapters.ParquetFileAdapter
    monkeypatch.setattr(adapter, "_BATCH_SIZE", 2000)  # TFDS drops rows after its first batch
    check_prepared_folder(tmp_path, "parquet")


@pytest.mark.full
def test_a_prepared_folder_that_tensorflow_wrote(tmp_path):
    check_prepared_folder(tmp_path, "tfrecord")


@pytest.mark.full
def test_a_manual_file_with_another_checksum_is_refused(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/t10k-labels-idx1-ubyte.gz").write_bytes(b"other")
    with pytest.raises(InputError, match=r"t10k-labels-idx1-ubyte\.gz does not have the checksum"):
        prepared_run("tfds:fashion_mnist", tmp_path / "s", f"data.manual_dir={tmp_path}/files")


@pytest.mark.full
@pytest.mark.long
def test_the_examples_builder_has_the_official_test_rows(tmp_path):
    import gzip

    assert FASHION.is_dir(), "install Debian's dataset-fashion-mnist"
    changes = (f"data.manual_dir={FASHION}", "data.splits.train=train[:1%]")
    run, dataset = prepared_run(f"tfds:{ROOT}/examples/fashion_mnist.py", tmp_path, *changes)
    official = gzip.decompress((FASHION / "t10k-images-idx3-ubyte.gz").read_bytes())[16:]
    expected = sorted(official[start : start + 784] for start in range(0, len(official), 784))
    assert sorted(map(bytes, column(run, dataset, "test", "image"))) == expected


@pytest.mark.parametrize(
    ("source", "change", "message"),
    [
        ("tfds:fashon_mnist", "name=colours", "Did you mean 'fashion_mnist'"),
        ("tfds:irsi", "name=colours", "Did you mean 'iris'"),
        ("tfds:no.such.module:Class", "name=colours", "there is no module"),
        (f"tfds:{builders.__file__}", "name=colours", "name a TFDS builder"),
        (f"tfds:{builders.__file__}:Empty", "name=colours", "no rows"),
        (BUILDER, "data.splits.test=tset", "data.splits.test: 'tset' is no split"),
        (BUILDER, "data.splits={train: train, test: 'train[:5]'}", "do not overlap"),
        (BUILDER, "data.splits.test=test[:0]", "data.splits.test"),
        (BUILDER, "data.label=kinds", "Did you mean 'kind'"),
        (BUILDER, "model.name=cnn", "cnn reads one image"),
        (BUILDER, "model.size=huge", "mlp has no size 'huge'"),
        (BUILDER, "model.options.widht=3", "model.options.widht: unknown setting"),
    ],
)
def test_a_mistake_is_named_with_its_fix(storage, source, change, message):
    with pytest.raises(InputError, match=message):
        prepared_run(source, storage, change)


@pytest.mark.parametrize(
    ("builder", "changes", "only_for_files"),
    [
        ("Orders", "data.label=came data.input=colour,town,price", ""),
        ("Orders", "data.label=came data.input=price data.categories=price", ""),
        ("Orders", "model.name=decoder data.length=32", ""),
        ("Orders", "model.name=dlrm data.user=town data.item=colour data.ignore=messages", ""),
        ("Notes", "model.name=bert data.length=32", "data.text=note data.label=came"),
        ("Notes", "model.name=bert task=masked data.length=32", "data.text=note"),
        ("Answers", "model.name=t5 data.length=32", "data.text=note data.label=answer"),
    ],
)
def test_it_gives_what_the_same_records_give_as_json_lines(
    storage, builder, changes, only_for_files
):
    def content(source, *more):
        run, dataset = prepared_run(source, storage, "data.id=serial", *changes.split(), *more)
        row, found = dataset.preprocessing.row, {}
        for split in dataset.splits:
            for each in rows_of(run, dataset, split).to_pylist():
                inputs = [each[f"input.{name}"] for name in row.inputs]
                if not row.is_packed:
                    found[each["id"]] = split, each["label"], inputs
                    continue
                planes = [
                    np.frombuffer(it, "i4").reshape(c.shape)
                    for it, c in zip(inputs, row.inputs.values(), strict=True)
                ]
                for number, name in enumerate(json.loads(each["id"]), 1):
                    found[name] = split, [it[:-1, it[-1] == number].tolist() for it in planes]
        return row, dataset.preprocessing.vocabularies, dataset.preprocessing.classes, found

    file = write_jsonl(storage / "files/orders.jsonl", list(builders.orders()))
    expected = content(file, *only_for_files.split())
    assert len(expected[3]) == 400 and content(f"tfds:{builders.__file__}:{builder}") == expected


def test_a_model_is_never_fed_features_of_other_names(storage):
    run, dataset = prepared_run(BUILDER, storage)
    age, size = dataset.preprocessing.row.inputs.values()
    wanted = Schema(inputs={"body/income": age, "body/size": size})
    with pytest.raises(InputError, match="but the model reads body/income"):
        prepare_dataset(
            DatasetOrder(
                Request.to_train(run.settings),
                run.data_snapshot,
                Preprocessing(row=wanted, classes=()),
            )
        )

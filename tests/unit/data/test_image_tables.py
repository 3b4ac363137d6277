"""Images with a table of labels, in shards, and as training varies them."""

import io
import json
import shutil
import tarfile

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from support.data import write_csv
from support.runs import prepared_run, rows_of
from tpuflow.core.columns import to_numpy
from tpuflow.core.errors import InputError
from tpuflow.models.tasks.augmentation import augmented


def pictures_of(run, dataset):
    [(name, column)] = dataset.preprocessing.row.inputs.items()
    rows = pa.concat_tables(rows_of(run, dataset, split) for split in dataset.splits)
    pixels = to_numpy(rows, name, column)
    return sorted(zip(rows["label"].to_pylist(), map(bytes, pixels), strict=True))


def expected(photos):
    return sorted((f.parent.name, Image.open(f).tobytes()) for f in photos.rglob("*.png"))


def flat_copy(photos, folder):
    folder.mkdir(parents=True)
    return [(shutil.copy(file, folder), file) for file in sorted(photos.rglob("*.png"))]


def write_tar(photos, path, label):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for file in photos.rglob("*.png"):
            members = {"PNG": file.read_bytes(), "pkl": b"never opened"} | label(file.parent.name)
            for suffix, content in members.items():
                member = tarfile.TarInfo(f"./x/{file.stem}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return path


@pytest.mark.parametrize("spelling", ["images/{}.png", "{}.PNG", "{}", "C:\\data\\images\\{}.png"])
def test_a_table_gives_the_labels(photos, tmp_path, spelling):
    files = [file for _, file in flat_copy(photos, tmp_path / "data/images")]
    rows = [{"File": spelling.format(file.stem), "colour": file.parent.name} for file in files]
    write_csv(tmp_path / "data/labels.csv", [*rows, {"File": "gone.png", "colour": "red"}])
    run, dataset = prepared_run(tmp_path / "data", tmp_path / "storage")
    assert pictures_of(run, dataset) == expected(photos)
    assert dataset.card.rejected == (("labels.csv:121", "no image is called 'gone.png'"),)


def test_a_table_gives_splits_and_numbers_to_learn(photos, tmp_path):
    files = [file for _, file in flat_copy(photos, tmp_path / "data")]
    rows = [
        {"f": f.name, "age": n / 2, "split": "test" if n < 9 else "Train"}
        for n, f in enumerate(files)
    ]
    table = write_csv(tmp_path / "data/labels.csv", rows[:-1])
    run, dataset = prepared_run(tmp_path / "data", tmp_path / "storage", "task=regress")
    assert sorted(map(float, rows_of(run, dataset, "test")["label"].to_pylist())) == [
        n / 2 for n in range(9)
    ]
    assert dataset.ignored == 1
    with pytest.raises(InputError, match="names images"):
        prepared_run(table, tmp_path / "storage", "data.label=age", "data.ignore=split")


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("a.tar", lambda colour: {"cls": f"{colour}\n".encode()}),
        ("a.tar.gz", lambda colour: {"json": json.dumps({"Label": colour, "n": 1}).encode()}),
    ],
)
def test_webdataset(photos, tmp_path, name, label):
    source = write_tar(photos, tmp_path / name, label)
    assert pictures_of(*prepared_run(source, tmp_path / "storage")) == expected(photos)
    source.write_bytes(source.read_bytes()[: source.stat().st_size // 2048 * 1024])
    with pytest.raises(InputError, match="cut short"):
        prepared_run(source, tmp_path / "storage")


def test_images_in_parquet(photos, tmp_path):
    files = list(photos.rglob("*.png"))
    rows = [
        {"image": {"bytes": f.read_bytes(), "path": f.name}, "label": f.parent.name} for f in files
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert pictures_of(*prepared_run(tmp_path / "a.parquet", tmp_path / "storage")) == expected(
        photos
    )


@pytest.mark.full
def test_tfrecords_that_tensorflow_writes(photos, tmp_path):
    import tensorflow as tf

    (tmp_path / "data").mkdir()
    files = sorted(photos.rglob("*.png"))
    for shard, packing in enumerate(("GZIP", "")):
        path = tmp_path / f"data/part.tfrecord-0000{shard}-of-00002"
        with tf.io.TFRecordWriter(str(path), packing) as writer:
            for file in files[shard::2]:
                features = (example := tf.train.Example()).features.feature
                features["image/encoded"].bytes_list.value.append(file.read_bytes())
                features["label"].bytes_list.value.append(file.parent.name.encode())
                features["size"].float_list.value.extend([len(file.stem), 0.5])
                writer.write(example.SerializeToString())
    assert pictures_of(*prepared_run(tmp_path / "data", tmp_path / "storage")) == expected(photos)
    path.write_bytes(path.read_bytes()[:-9] + b"one flaw!")
    _, dataset = prepared_run(tmp_path / "data", tmp_path / "storage", "data.input=size")
    assert dataset.card.rejected == ((f"{path.name}:60", "it fails its checksum"),)
    assert dataset.preprocessing.scales["size"].mean[1] == 0.5


@pytest.mark.parametrize("flips", [False, True])
def test_augmentation_moves_a_dot_a_little_and_mirrors_only_on_request(flips):
    images = np.zeros((200, 32, 32, 1), np.uint8)
    images[:, 10, 5] = 100
    names = ("crop", "colour", *["flip"] * flips)
    varied = np.asarray(jax.jit(augmented, static_argnums=2)(images, jax.random.key(0), names))
    downs, acrosses = np.divmod(varied.reshape(200, -1).argmax(1), 32)
    assert set(downs) == set(range(8, 13))
    assert set(acrosses) == {*range(3, 8), *(range(24, 29) if flips else ())}
    assert 80 < varied.max((1, 2, 3)).min() < 95 < 105 < varied.max() < 122

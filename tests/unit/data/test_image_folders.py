import io
import shutil

import numpy as np
import pyarrow.compute as pc
import pytest
from PIL import Image

import tpuflow
from support.data import write_photos
from support.runs import ids_by_split, prepared_run, rows_of, settings_for, whole_run
from tpuflow.core.columns import to_numpy
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.core.schema import Column
from tpuflow.data import images
from tpuflow.data.sources import image_folder
from tpuflow.preflight.preparation import prepare
from tpuflow.preflight.resolution import resolve

RGB = Column(kind="image", shape=(4, 4, 3))


@pytest.fixture
def folder(photos, tmp_path):
    return shutil.copytree(photos, tmp_path / "photos")


def saved(image, kind, **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def test_every_image_is_stored_once_with_its_pixels_and_class(photos, tmp_path):
    run, dataset = prepared_run(photos, tmp_path)
    seen = []
    for split in ("train", "validation", "test"):
        rows = rows_of(run, dataset, split)
        pixels = to_numpy(rows, "image", dataset.preprocessing.row.inputs["image"])
        for row, stored in zip(rows.select(["id", "label"]).to_pylist(), pixels, strict=True):
            np.testing.assert_array_equal(stored, Image.open(photos / row["id"]))
            assert row["id"].startswith(row["label"] + "/")
            seen.append(photos / row["id"])
    assert sorted(seen) == sorted(photos.rglob("*.png"))


def test_litter_is_counted_and_changes_nothing(photos, folder, tmp_path):
    litter = [".ipynb_checkpoints/a.png", ".DS_Store", "red/._1.jpg", "red/notes.txt"]
    for name in litter:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(folder / "red/0.png", folder / name)
    _, clean = prepared_run(photos, tmp_path / "a")
    _, littered = prepared_run(folder, tmp_path / "b")
    assert littered == clean.model_copy(update={"ignored": 4})
    assert littered.preprocessing.classes == ("blue", "green", "red")


def decode(content, column):
    return images.decode(content, column, images.Depth({}, "image"), {})[0]


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (saved(Image.new("CMYK", (9, 9), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(Image.new("RGB", (9, 9), "red").convert("P"), "GIF"), (255, 0, 0)),
        (saved(Image.new("I;16", (9, 9), 32768), "PNG"), (128, 128, 128)),
        (saved(Image.new("I", (9, 9), 200), "TIFF"), (200, 200, 200)),
        (saved(Image.new("RGBA", (9, 9), (0, 0, 0, 0)), "PNG"), (255, 255, 255)),
        (saved(Image.new("1", (9, 9), 1), "BMP"), (255, 255, 255)),
    ],
    ids=["cmyk", "palette", "16-bit", "8 bits in 32", "transparent", "1-bit"],
)
def test_every_colour_mode_keeps_its_colour(content, colour):
    np.testing.assert_allclose(decode(content, RGB)[2, 2], colour, atol=3)


def test_a_photo_is_turned_as_its_camera_says():
    image, exif = Image.new("RGB", (4, 4), "black"), Image.Exif()
    image.putpixel((0, 0), (255, 255, 255))
    exif[0x0112] = 3
    assert decode(saved(image, "PNG", exif=exif), RGB)[3, 3, 0] == 255


def test_an_image_over_the_pixel_limit_is_refused_unread(monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 80)
    with pytest.raises(images.BadImage, match="9x9 is over 80 pixels"):
        decode(saved(Image.new("RGB", (9, 9)), "PNG"), RGB)


def test_the_content_decides_the_format_and_not_the_suffix(folder, tmp_path):
    (folder / "red/0.png").rename(folder / "red/x.JPEG")
    run, dataset = prepared_run(folder, tmp_path / "storage")
    assert any("red/x.JPEG" in ids for ids in ids_by_split(run, dataset).values())


def test_damaged_files_are_named_and_a_few_are_allowed(folder, tmp_path, capsys):
    whole = saved(Image.effect_noise((64, 64), 50), "JPEG")
    (folder / "red/half.jpg").write_bytes(whole[: len(whole) // 2])
    (folder / "blue/empty.png").touch()
    with pytest.raises(InputError, match=r"(?s)2 of 122 rows.*blue/empty.png.*red/half.jpg"):
        prepared_run(folder, tmp_path / "storage")
    _, dataset = prepared_run(folder, tmp_path / "storage", "data.max_rejected_share=0.02")
    assert dataset.rejected == 2
    assert "red/half.jpg" in capsys.readouterr().err


def test_given_split_folders_are_kept_whole(tmp_path):
    write_photos(tmp_path / "data/Train", 90)
    write_photos(tmp_path / "data/test", 7, seed=1)
    ids = ids_by_split(*prepared_run(tmp_path / "data", tmp_path / "storage"))
    assert len(ids["test"]) == 7
    assert ids["validation"] and all(i.startswith("Train/") for i in ids["validation"])


def test_train_can_be_a_class(tmp_path):
    write_photos(tmp_path / "data", 90, {"train": (0, 0, 0), "car": (200, 0, 0)})
    _, dataset = prepared_run(tmp_path / "data", tmp_path / "storage")
    assert dataset.preprocessing.classes == ("car", "train")


def test_a_grown_folder_moves_no_row_and_reuses_shards(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(image_folder, "PART_FILES", 8)
    run, before = prepared_run(folder, tmp_path / "storage")
    parts = len(list((tmp_path / "storage/shards").iterdir()))
    shutil.copy(folder / "red/0.png", folder / "red/new.png")
    _, after = prepared_run(folder, tmp_path / "storage", run_id="two")
    for split, ids in ids_by_split(run, before).items():
        assert set(ids_by_split(run, after)[split]) - {"red/new.png"} == set(ids)
    assert parts > 5
    assert len(list((tmp_path / "storage/shards").iterdir())) - parts == 1


def test_unchanged_content_is_reused_and_changed_content_is_not(folder, tmp_path):
    run, first = prepared_run(folder, tmp_path / "storage")
    assert prepare(run).status == "reused"
    moved = folder.rename(tmp_path / "moved")
    assert prepared_run(moved, tmp_path / "storage")[1] == first
    shutil.copy(moved / "blue/2.png", moved / "red/0.png")
    assert prepared_run(moved, tmp_path / "storage")[1] != first


def test_storage_inside_the_source_is_not_data(folder):
    first = prepared_run(folder, folder / "storage")[1]
    assert prepared_run(folder, folder / "storage", run_id="two")[1] == first


def test_a_damaged_shard_is_named_and_can_be_made_again(photos, tmp_path):
    run, dataset = prepared_run(photos, tmp_path)
    shard = tmp_path / "shards" / dataset.splits["train"][0].path
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    with pytest.raises(TpuflowError, match="running again prepares it anew"):
        rows_of(run, dataset, "train")
    assert prepare(run).status == "ran"
    assert len(rows_of(run, dataset, "train")) == dataset.rows("train")


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("red", "in no class folder"),
        ("red/0.png", "in no class folder"),
        ("none", "does not exist"),
    ],
)
def test_the_wrong_level_of_folder_is_explained(photos, tmp_path, part, message):
    with pytest.raises(InputError, match=message):
        prepared_run(photos / part, tmp_path)


@pytest.mark.parametrize(
    ("other", "classes", "message"),
    [
        ("extra", ("red", "blue"), "split folders beside 'extra'"),
        ("test", ("RED", "blue"), "'red' and 'RED' may be one class or two"),
        ("test", ("rot", "blau"), "Name the classes the same"),
    ],
)
def test_splits_that_do_not_match_are_refused(tmp_path, other, classes, message):
    write_photos(tmp_path / "data/train", 30)
    write_photos(tmp_path / "data" / other, 6, dict.fromkeys(classes, (0, 0, 0)))
    with pytest.raises(InputError, match=message):
        prepared_run(tmp_path / "data", tmp_path / "storage")


def test_a_file_that_changes_under_the_run_spoils_no_shard(folder, tmp_path):
    run = resolve(settings_for(folder, tmp_path / "storage"), "train", "one")
    content = (folder / "red/0.png").read_bytes()
    (folder / "red/0.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"red/0\.png changed"):
        prepare(run)
    (folder / "red/0.png").write_bytes(content)
    assert prepare(run).rows["rejected"] == 0


@pytest.mark.parametrize(
    ("mode", "suffix", "values", "expected"),
    [
        ("I;16", "png", [255, 256, 4095], [15, 16, 255]),
        ("F", "tiff", [0.5, 500, 1000], [0, 125, 249]),
        ("I", "tiff", [-1000, 0, 1000], [2, 127, 252]),
    ],
)
def test_deep_images_share_one_scale_that_the_model_keeps(
    tmp_path, monkeypatch, mode, suffix, values, expected
):
    monkeypatch.setattr(images, "SAMPLE", 1)  # which does not show the whole range
    for number in range(90):
        (path := tmp_path / f"data/class{number % 3}/{number}.{suffix}").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.new(mode, (4, 4), values[number % 3]).save(path)
    run, dataset = prepared_run(tmp_path / "data", tmp_path / "s")
    rows = rows_of(run, dataset, "train").to_pylist()
    found = {(row["label"], row["input.image"][0]) for row in rows}
    assert found == {(f"class{n}", value) for n, value in enumerate(expected)}

    model = tpuflow.load_model(whole_run(run.settings).model)
    alone = model.predict([Image.new(mode, (4, 4), value) for value in (values[0], 5000)])
    first = model.predict(tmp_path / "data").filter(pc.field("id") == f"class0/0.{suffix}")
    assert alone["score"][0].as_py() == pytest.approx(first["score"][0].as_py())
    assert "its pixels reach 5000" in alone["error"][1].as_py()


def test_images_in_memory_are_predicted_as_their_files_are(photos, tmp_path):
    model = tpuflow.load_model(whole_run(settings_for(photos, tmp_path, "train.steps=2")).model)
    [expected] = model.predict(path := photos / "red/0.png")["score"].to_pylist()
    pixels = np.asarray(image := Image.open(path))
    forms = [path.read_bytes(), image, pixels, pixels / 255]
    for rows in (forms, [{"image": form} for form in forms]):
        assert model.predict(rows)["score"].to_pylist() == pytest.approx([expected] * 4)

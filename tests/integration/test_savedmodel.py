"""A SavedModel gives the batch pipeline's results from raw rows, without tpuflow or JAX."""

import io
import json
import math
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from typer.testing import CliRunner

import tpuflow
from support.data import customers, write_csv
from support.exports import exported, published
from support.runs import LEARNER, settings_for, train, whole_run
from support.saved_models import assert_same, served
from tpuflow.cli.main import app
from tpuflow.config.run_form import as_document
from tpuflow.core import storage
from tpuflow.core.errors import InputError

FULL, LONG = pytest.mark.full, pytest.mark.long
SAMPLES = Path(__file__).parents[1] / "samples"
TEXTS = {
    "city": [
        *(
            "ZÜRICH",
            " zu\u0308rich\u00a0",
            "new\nyork",
            "ｋöｌｎ; süd",
            "Bern",
            "",
            "  ",
            "NA",
            "?",
        ),
        *("ΟΔΟΣ", "οδοσ", "οδος", "İzmir", "izmir", "서울", "vie\u0302\u0323t", "x" * 10_001),
    ],
    "zip": ["00501", "501", "501.0", "501,0", '="00501"', "0000501", "2134", "7", "", "-999"],
    "member": ["yes", "TRUE", "1", "1.0", "n", "f", "0", "maybe", "", "null"],
    "floor": ["1", "01", "2.00", "\u0663", "\uff12", "9", ""],
    "rate_(%)": ["12.5%", "7 %", "-3%", "1.125%", "5", "0", "", "n/a", "high"],
    "joined": [
        *("2024-02-29", "2023-02-29", "2024-03-01T00:30:00+02:00", "2023-12-31 23:59:59.5-00:30"),
        *("2024-05-05 10:00:00+00", "2024-06-01T08:15Z", "1969-12-31 23:00:00", "2400-01-01"),
        *(" 2024-07-04 ", "", "-", "NA", "soon", "20240101", "2024-01-02 03:04:05 UTC"),
    ],
}
NUMBERS = {
    "monthly_income": [3800.5, 700.25, math.nan, math.inf, 1e39, -999.0, 2500.0, 1e9],
    "serial": [1.7e12 + 3, 1.7e12 + 40, 1.7e12 + 77, math.nan, 1.7e12 + 18],
}


def members(count=300):
    cities = ["Zürich", "New\nYork", "Köln; Süd", "ΟΔΟΣ", "İzmir", "서울", "Việt", ""]
    for number, row in enumerate(customers(count)):
        pick, income = np.random.default_rng(number).choice, row["monthly income"]
        yield {
            "Monthly Income": income,
            "serial": 1_700_000_000_000 + int(pick(90)),
            "city": pick(cities),
            "zip": pick(["00501", "02134", "10001"]),
            "member": pick(["Yes", "No"]),
            "floor": pick(["1", "2", "3"]),
            "Rate (%)": f"{pick(200) / 10}%",
            "joined": str(np.datetime64("2023-11-01T00:00") + np.timedelta64(pick(400_000), "m")),
            "plan": "Gold" if income > 3900 else "basic",
            "tier": int(income // 1500),
            "spend": income / 500 + pick(3),
            "visits": int(pick(5)),
            "likes": ";".join(["tea"] * (income > 2000) + ["jam"] * (income < 3000)),
        }


def awkward_rows():
    """Each awkward value in turn, in a row that is otherwise usual."""
    every = TEXTS | NUMBERS
    usual = {name: values[0] for name, values in every.items()}
    return [usual | {name: value} for name, values in every.items() for value in values]


def table_case(folder, label, *changes):
    labels = {"plan", "tier", "spend", "visits", "likes"}
    unused = sorted(name for name in labels if name not in label)
    changes += (f"data.label={label}", f"data.ignore={unused}", "data.categories=[zip, floor]")
    source = write_csv(folder / "a.csv", list(members()))
    settings = settings_for(source, folder / "storage", *LEARNER, *changes)
    rows = awkward_rows()
    inputs = {name.removesuffix("_(%)"): [row[name] for row in rows] for name in rows[0]}
    return settings, write_csv(folder / "new.csv", rows), inputs


def photo_files():
    random, files = np.random.default_rng(0), []
    for size, kind in [((8, 8), "PNG"), ((301, 150), "JPEG"), ((5, 13), "PNG"), ((40, 47), "JPEG")]:
        coarse = Image.fromarray(random.integers(0, 256, (3, 3, 3), np.uint8))
        coarse.resize(size).save(content := io.BytesIO(), kind)
        files.append(content.getvalue())
    return [*files, b"no image"]


def image_case(folder, photos, *changes):
    files = photo_files()
    settings = settings_for(photos, folder / "storage", "train.steps=8", *changes)
    return settings, [{"image": it} for it in files], {"image": files}


def compare(folder, cases):
    requests, results = [], []
    for name, (settings, rows, inputs) in cases.items():
        uri = whole_run(settings).model
        requests.append((exported(settings, folder / f"{name}-out", "savedmodel", uri), inputs))
        assert (folder / f"{name}-out/README.md").read_text() == Path(uri, "README.md").read_text()
        asked = {"predict.output": settings.predict.output}
        results.append(tpuflow.load_model(uri, asked).predict(rows))
    for name, *both in zip(cases, served(*requests), results, strict=True):
        assert_same(*both, name)


def export(folder, model, *more, out="out"):
    (config := folder / "a.yaml").write_text(as_document(settings_for("", folder / "storage")))
    out = out if "://" in out else folder / out
    line = ["export", config, out, "--model", model, "--format", "savedmodel", *more]
    return CliRunner().invoke(app, list(map(str, line)), catch_exceptions=False)


def sample(name, number=2):
    return next((SAMPLES / f"{number}/storage/models/{name}").glob(f"{name}-*"))


@FULL
def test_a_table_with_every_kind_of_column_and_a_rare_class(tmp_path):
    compare(tmp_path, {"mlp": table_case(tmp_path, "plan", "task_options.threshold=0.2")})


@FULL
@LONG
@pytest.mark.parametrize(
    "case",
    [
        ("tier", "task=classify", "data.missing=['-999', Bern, soon]"),
        ("likes", "task=tag"),
        ("spend", "task=regress"),
        ("visits", "task=regress", "task_options.loss=poisson"),
        ("[spend, visits]", "task=regress", "task_options.quantiles=[0.1, 0.5, 0.9]"),
        ("plan", "model.name=support.own:Net", "model.options={}", "predict.output=embedding"),
        ("plan", "model.name=support.own:LinenNet", "model.options={}"),
    ],
    ids=" ".join,
)
def test_tasks_and_models_of_tables(tmp_path, case):
    compare(tmp_path, {"table": table_case(tmp_path, *case)})


@FULL
@LONG
def test_typed_records_with_a_vector_and_over_a_thousand_classes(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(4400, 3)).tolist()
    rows = [
        {"vector": it, "country": ["NA", "DE", None][n % 3], "label": f"c{n % 1100}"}
        for n, it in enumerate(vectors)
    ]
    (source := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    inputs = {"vector": vectors[:6], "country": [it["country"] or "" for it in rows[:6]]}
    settings = settings_for(source, tmp_path / "storage", *LEARNER)
    compare(tmp_path, {"typed": (settings, rows[:6], inputs)})


@FULL
@LONG
@pytest.mark.parametrize(
    "changes",
    [
        ("model.name=cnn",),
        ("model.name=mlp",),
        ("model.name=resnet", "model.options={stem_shrinks: true}", "data.image_size=15"),
        ("model.name=vit", "model.options={depth: 2}"),
    ],
    ids=" ".join,
)
def test_models_of_images(tmp_path, photos, changes):
    compare(tmp_path, {"images": image_case(tmp_path, photos, *changes)})


@FULL
@LONG
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("vit", ("model.lora.rank=2", "data.image_size=12")),
        ("vit", ("model.lora.rank=2", "model.lora.base=int8")),
        ("resnet", ()),
    ],
)
def test_tuned_published_models(tmp_path, photos, family, changes):
    published(family, origin := tmp_path / "base")
    changes += ("model.name=", f"model.init_from={origin}", "train.learning_rate=3e-3")
    compare(tmp_path, {family: image_case(tmp_path, photos, *changes)})


@FULL
@LONG
def test_a_checkpoint_goes_to_a_bucket(tmp_path, s3):
    settings, rows, inputs = table_case(tmp_path, "plan")
    uri = whole_run(settings).model
    (config := tmp_path / "a.yaml").write_text(as_document(settings))
    line = ["checkpoints", "export", str(config), "one", out := f"{s3}/saved/1", "--json"]
    done = CliRunner().invoke(app, [*line, "--format", "savedmodel"], catch_exceptions=False)
    assert json.loads(done.stdout)["inputs"]["rate"] == "rate_(%)"
    storage.copy_folder(out, str(tmp_path / "copy"))
    assert_same(*served((tmp_path / "copy", inputs)), tpuflow.load_model(uri).predict(rows))


@FULL
@LONG
def test_a_failed_export_leaves_nothing(tmp_path, monkeypatch):
    def full_disk(source, target):
        assert list((tmp_path / "out/variables").iterdir())
        raise OSError("No space left on device")

    monkeypatch.setattr(storage, "copy", full_disk)
    with pytest.raises(OSError, match="No space"):
        export(tmp_path, sample("table"))
    assert not list(tmp_path.glob("out/**/*"))


class Spectral(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.last = nnx.Linear(inputs, outputs, rngs=rngs)

    def __call__(self, x):
        return self.last(jnp.fft.fft(x).real)


class Centred(Spectral):
    def __call__(self, x):
        return self.last(x - x.mean(0))


class Noisy:
    extends = "classify"

    def forward(self, models, batch, keys):
        return models["model"](batch["inputs"]) + jax.vmap(jax.random.normal)(keys)[:, None]


@FULL
@LONG
@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ((f"model.name={__name__}:Spectral",), "the JAX operation .*fft.*, which .*Spectral uses"),
        ((f"model.name={__name__}:Centred",), "must not depend on other rows"),
        (("model.name=support.own:LinenNet", f"task={__name__}:Noisy"), "Noisy, whose forward"),
        (
            ("model.name=support.plain_flax:Autoencoder", "task=support.plain_flax:Reconstruct"),
            "the task support.plain_flax:Reconstruct",
        ),
    ],
)
def test_code_that_cannot_go_inside_is_named(tmp_path, changes, said):
    source = write_csv(tmp_path / "a.csv", customers(100))
    run, _ = train(
        source, tmp_path / "storage", *["data.label=plan"] * ("task supp" not in said), *changes
    )
    with pytest.raises(InputError, match=said):
        exported(run, tmp_path / "out", "savedmodel")
    assert not (tmp_path / "out").exists()


def test_what_is_refused_before_tensorflow_is_needed(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    for name, more, said in [
        ("text", (), "the processor documents of the model decoder"),
        ("ratings", (), "the processor interactions of the model dlrm"),
        ("table", ("--dtype", "bfloat16"), "--dtype: the format savedmodel"),
        ("table", (), "--format: savedmodel needs tensorflow. Install tpuflow's extra"),
    ]:
        with pytest.raises(InputError, match=said):
            export(tmp_path, sample(name), *more)

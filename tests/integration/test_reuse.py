"""What is reused is keyed on all that made it, and checked first."""

import json
import secrets
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from support.command import COMMAND, ROOT, sets
from support.data import csv_text, customers, write_csv
from support.runs import LEARNER, ids_by_split, launched, prepared_run, settings_for, whole_run
from tpuflow.config.settings import DataSettings
from tpuflow.core import storage, user_code
from tpuflow.core.errors import InputError
from tpuflow.core.outages import is_loss
from tpuflow.preflight.preparation import prepare
from tpuflow.preflight.resolution import resolve, resolve_trial
from tpuflow.runs import removal, reuse, sweep_space
from tpuflow.runs.cleaning import survey
from tpuflow.runs.registry import ModelManifest, Registry

TINY = ("data.label=plan", *LEARNER)
NET = """
from flax import nnx

class Net(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.a = nnx.Linear(inputs, outputs, rngs=rngs)

    def __call__(self, x):
        return self.a(x)
"""


@pytest.fixture
def project(tmp_path):
    write_csv(tmp_path / "a.csv", customers(150))
    write_csv(tmp_path / "new/1.csv", customers(300, 200))
    source = f"predict.source={tmp_path}/new"
    return lambda *more: settings_for(
        tmp_path / "a.csv", tmp_path / "storage", *TINY, source, *more
    )


@pytest.mark.parametrize("damage", [lambda c: b"", lambda c: c.partition(b"\n")[2], None])
def test_damaged_predictions_are_not_taken_over(project, tmp_path, damage):
    settings = project("predict.format=jsonl")
    whole_run(settings, run_id="a")
    whole = (part := tmp_path / "storage/predictions/a/part-000000.jsonl").read_bytes()
    part.write_bytes(damage(whole) if damage else whole)
    whole_run(settings, "predict", "b")
    assert launched == (["predict"] if damage else [])
    assert (tmp_path / "storage/predictions/b" / part.name).read_bytes() == whole
    if damage:
        with pytest.raises(InputError, match=r"part-000000\.jsonl was changed"):
            whole_run(settings, run_id="a")


@pytest.mark.parametrize(
    ("files", "old", "new"),
    [
        ("datasets/*/manifest.json", b'"rows": 300', b'"rows": 200'),
        ("datasets/*/manifest.json", b"Gold", b"Bold"),
        ("shards/*/*.parquet", b"PAR1", b"PAR2"),
        ("[sdl]*/**/*.json", b'"rows": 300', b'"rows": 200'),
        ("[sdlr][haie][!n]*/**/*.json", b"{", b""),
        ("results/scores/*", b'"accuracy": 0', b'"accuracy": 1'),
    ],
)
def test_damaged_derived_data_is_made_again(project, tmp_path, files, old, new):
    first, changed = whole_run(project(), run_id="a"), 0
    for file in (tmp_path / "storage").glob(files):
        changed += old in file.read_bytes()
        file.write_bytes(file.read_bytes().replace(old, new))
    second = whole_run(project(), run_id="b")
    assert changed and (second.metrics, second.rows) == (first.metrics, first.rows)
    assert pq.read_table(second.predictions).equals(pq.read_table(first.predictions))


def test_another_default_or_another_reader_prepares_anew(tmp_path, monkeypatch):
    def prepared():
        return prepared_run(source, tmp_path / "storage", *TINY, run_id=secrets.token_hex(4))

    source = write_csv(tmp_path / "a.csv", customers(300))
    run, first = prepared()
    with monkeypatch.context() as patch:
        patch.setattr(reuse, "reader_fingerprint", lambda: "corrected")
        second = prepared()[1]
    assert not first.shard_folders() & second.shard_folders()
    assert ids_by_split(run, first) == ids_by_split(run, second)

    class Later(DataSettings):
        test_share: float = 0.3

    later = run.settings.model_copy(update={"data": Later(source=str(source), label="plan")})
    assert prepare(run.model_copy(update={"settings": later})).rows["test"] > 2 * first.rows("test")


@pytest.mark.full
@pytest.mark.parametrize("bucket", ["s3", "gs"])
def test_an_object_that_is_replaced_after_its_listing_is_not_read(bucket, request, tmp_path):
    uri, text = (
        f"{request.getfixturevalue(bucket)}/{secrets.token_hex(4)}/a.csv",
        csv_text(customers(99)),
    )
    storage.write(uri, text.encode())
    run = resolve(settings_for(uri, tmp_path, *TINY), "train", "one")
    storage.write(uri, text.replace("Gold", "Bold").encode())
    with pytest.raises(InputError, match="changed while the run was reading it"):
        prepare(run)


@pytest.mark.full
@pytest.mark.long
def test_two_first_runs_of_the_quick_start_at_once(tmp_path):
    changes = sets(f"storage={tmp_path}", "train.steps=2", "accelerator=cpu-1")
    line = [*COMMAND, "run", ROOT / "examples/digits.yaml", "--json", *changes]
    both = [subprocess.Popen(line, stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (json.loads(process.communicate()[0]) for process in both)
    assert first["weights_sha256"] == second["weights_sha256"]


def test_listings_grow_in_step_with_the_nights_and_are_cleaned(project, tmp_path):
    def size():
        files = (tmp_path / "storage").glob("**/*")
        return sum(
            f.stat().st_size
            for f in files
            if {"listings", "snapshots"} & set(f.parts) and f.is_file()
        )

    whole_run(settings := project("predict.incremental=true"))
    sizes = [size()]
    for night in range(4):
        for number in range(30):
            write_csv(tmp_path / f"new/{night}-{number}.csv", customers(1, 100 * night + number))
        assert whole_run(settings, "predict", f"night{night}").rows["predict"] == 30
        sizes.append(size())
    assert sizes[4] - sizes[3] < 1.1 * (sizes[2] - sizes[1])
    removal.remove(survey(Registry.of(settings), 0).unused)
    assert size() < sizes[0]


@pytest.mark.parametrize(("given", "rates"), [("5e-5", [5e-5, 5e-5]), ("", [5e-5, 3e-4])])
def test_a_learning_rate_that_is_given_is_every_trials(tmp_path, given, rates):
    small = ("model={name: decoder, options: {width: 4, heads: 1, depth: 1, hidden: 4}}",)
    small += ("data.length=8", "train.steps=1")
    whole_run(settings_for("synthetic", tmp_path, *small))
    tuning = ("model={init_from: champion}", "sweep.space={model.lora.rank: [0, 2]}")
    settings = settings_for("synthetic", tmp_path, *small, *tuning, f"train.learning_rate={given}")
    sweep = resolve(settings, "sweep", "sweep")
    trials = (
        sweep_space.applied(sweep.settings, changes)
        for changes in sweep_space.trials(sweep.settings)
    )
    runs = (resolve_trial(sweep, trial, f"trial{n}") for n, trial in enumerate(trials))
    assert [run.settings.train.learning_rate for run in runs] == rates


def test_a_fault_is_not_taken_for_a_lost_host(tmp_path, monkeypatch):
    (tmp_path / "raising.py").write_text("def go(error): raise error")
    monkeypatch.setenv(user_code.CODE_PATH_VARIABLE, str(tmp_path))
    for error in (KeyError("CANCELLED"), RuntimeError("ABORTED: mine"), TimeoutError()):
        with pytest.raises(type(error)):
            user_code.find("raising:go", "task")(error)
        assert not is_loss(error)
    taken = "Unable to initialize backend 'tpu': ABORTED: The TPU is already in use by process 7"
    assert not is_loss(RuntimeError(taken)) and not is_loss(KeyError("CANCELLED"))
    assert is_loss(ValueError("UNAVAILABLE: socket closed")) and is_loss(TimeoutError())


def test_a_model_runs_only_with_code_that_gives_its_outputs(project, tmp_path, monkeypatch):
    def with_code(text):
        (tmp_path / "changing.py").write_text(text)
        sys.modules.pop("changing", None)
        return project("model={name: 'changing:Net'}", "model.options={}")

    def predictions(text):
        summary = whole_run(with_code(text), "predict", secrets.token_hex(4))
        return pq.read_table(summary.predictions)["prediction"]

    monkeypatch.setenv(user_code.CODE_PATH_VARIABLE, str(tmp_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    first = whole_run(with_code(NET))
    flipped, right = NET.replace("self.a(x)", "self.a(-x)"), pq.read_table(first.predictions)
    with pytest.raises(InputError, match=r"changing:Net has changed .* gives other outputs"):
        predictions(flipped)
    with pytest.raises(InputError, match=r"champion(.|\n)*gives other outputs"):
        write_csv(tmp_path / "a.csv", customers(160))
        whole_run(with_code(flipped), run_id="two")
    assert not launched
    assert predictions(NET) == predictions(NET + "# A remark.") == right["prediction"]

    older = ModelManifest.read(uri := f"{first.model}/model.json").model_copy(update={"probe": ()})
    older.write(uri)
    with pytest.raises(InputError, match="cannot be shown to give the same"):
        predictions(NET + "# Another.")


def test_each_warning_reaches_the_summary_the_report_and_the_log(project, tmp_path, capsys):
    rows = customers(400)
    write_csv(tmp_path / "a.csv", [*rows, *rows[:99], rows[0] | {"age": "<b>old"}])
    for run_id in ("first", "reusing"):
        summary = whole_run(project("data.id=age", "data.max_rejected_share=0.2"), run_id=run_id)
        said, page = capsys.readouterr().err, storage.read(summary.report).decode()
        assert len(summary.warnings) == said.count("Warning: ") == page.count("<b>Warning:") >= 2
        assert all(f"Warning: {text}" in said for text in summary.warnings)
    files = (
        file for name in ("src", "components", "models") for file in (ROOT / name).rglob("*.py")
    )
    # The local runner notifies once the run, and so its summary, is complete.
    assert {f.name for f in files if '"Warning: ' in f.read_text()} == {"progress.py", "local.py"}

"""tpuflow deletes and overwrites only what it wrote, and finished results never change."""

import contextlib
import json
import random
import re
import secrets
import shutil
import threading

import pyarrow.parquet as pq
import pytest

from support.command import ROOT
from support.data import csv_text, customers, write_csv
from support.runs import LEARNER, launch_here, settings_for, stop_at, whole_run
from tpuflow.components.promote.by_hand import promote_version, roll_back
from tpuflow.config.targets import REHEARSE_VARIABLE
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.inference import units
from tpuflow.preflight.sketching import sketch_run
from tpuflow.runs import removal
from tpuflow.runs.cleaning import survey
from tpuflow.runs.registry import Registry

TINY = ("data.label=plan", *LEARNER)
HASH = "0123456789abcdef" * 2
FOREIGN = [
    *("datasets/churn/a.csv", f"datasets/{HASH}/manifest.json", f"datasets/{HASH}/rejected.jsonl"),
    *(f"shards/{HASH}/train.parquet", "shards/mine/test.parquet", f"listings/{HASH}.parquet"),
    *("runs/march/summary.json", "runs/march/checkpoints/4/manifest.json", "runs/notes.txt"),
    *("predictions/april/part-000000.parquet", "models/colours/notes.txt", "cleaning/rota.json"),
    "models/colours/promotions/2024 plans.txt",
]


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def clean(settings):
    removal.remove(survey(Registry.of(settings), 0).unused)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A storage with two versions, of which the second is the champion."""
    folder = tmp_path_factory.mktemp("trained")
    write_csv(folder / "a.csv", customers(150))
    for seed in (0, 1):
        settings = settings_for(folder / "a.csv", folder / "storage", *TINY, f"train.seed={seed}")
        version = whole_run(settings, run_id=f"seed{seed}").model.rpartition("/")[2]
        promote_version(settings, version)
    return folder


@pytest.fixture
def project(trained, tmp_path):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    write_csv(tmp_path / "new/1.csv", customers(5, 200))
    source = f"predict.source={tmp_path}/new"
    return lambda *more: settings_for(
        tmp_path / "a.csv", tmp_path / "storage", *TINY, source, *more
    )


def test_every_removal_goes_through_ownership():
    folders = (ROOT / name for name in ("src", "components", "models", "pipelines"))
    files = (file for folder in folders for file in folder.rglob("*.py"))
    removing = re.compile(r"storage\.(remove|tidy)\b|rmtree|unlink\(|rm_file|os\.(remove|rmdir)")
    found = {file.name for file in files if removing.search(file.read_text())}
    # The last removes from a worker's own temporary folder.
    assert found == {"ownership.py", "folder.py", "bucket.py", "compilations.py"}


@pytest.mark.parametrize(
    "place", ["folder", pytest.param("s3", marks=[pytest.mark.full, pytest.mark.long])]
)
def test_cleaning_a_storage_that_holds_its_own_source(tmp_path, request, place):
    root = (
        f"{request.getfixturevalue(place)}/{secrets.token_hex(4)}"
        if place == "s3"
        else str(tmp_path)
    )
    content = csv_text(customers(150)).encode()
    for path in FOREIGN:
        storage.write(f"{root}/{path}", content)
    settings = settings_for(f"{root}/datasets/churn", root, *TINY, "promote.threshold=1.5")
    whole_run(settings)
    inside = [f"runs/one/{path}" for path in ("a.txt", "checkpoints/4/arrays/a.txt", "jobs/a.txt")]
    for path in inside:
        storage.write(f"{root}/{path}", content)
    clean(settings)
    assert {storage.read(f"{root}/{path}") for path in FOREIGN + inside} == {content}
    left = {file.path for file in storage.walk(root)} - {*FOREIGN, *inside}
    assert not [path for path in left if path.startswith(("runs", "datasets", "shards"))]


@pytest.mark.parametrize(
    "path",
    ["predictions/march/part-000000.parquet", "runs/march/summary.json", "predictions/march"],
)
def test_a_folder_that_somebody_else_made_is_refused(project, tmp_path, path):
    storage.write(f"{tmp_path}/storage/{path}", b"mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="march exists, and tpuflow did not make it"):
        whole_run(project(), "predict", "march")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "change", ["source", "rollback", "cleaned", "predict.format=jsonl", "data.id=code", "pipeline"]
)
def test_finished_predictions_never_change_and_a_refusal_changes_nothing(project, tmp_path, change):
    settings = project(f"predict.incremental={change == 'rollback'}")
    first = whole_run(settings, "predict", "p")
    assert whole_run(settings, "predict", "p").steps["predict"] == "reused"
    if change == "source":
        write_csv(tmp_path / "new/2.csv", customers(3, 300))
    elif change in ("rollback", "cleaned"):
        (roll_back if change == "rollback" else clean)(settings)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="Use a new run id"):
        whole_run(
            project(change) if "=" in change else settings,
            "train" if change == "pipeline" else "predict",
            "p",
        )
    assert contents(tmp_path) == before
    # They still say which model made them.
    manifest = json.loads(storage.read(f"{first.predictions}/_manifest.json"))
    metadata = pq.read_schema(f"{first.predictions}/part-000000.parquet").metadata
    assert manifest["model"] == metadata[b"tpuflow.model"].decode() == first.model


def test_more_steps_under_one_id_train_on_and_predict_beside_the_first(project, tmp_path):
    before = contents(first := tmp_path / "storage/predictions/seed0")
    longer = whole_run(project("predict.source=", "train.steps=32"), run_id="seed0")
    assert (longer.resumed_from_step, longer.predictions) == (30, f"{first}@32")
    assert contents(first) == before
    assert json.loads(storage.read(f"{first}@32/_manifest.json"))["model"] == longer.model
    again = whole_run(project("predict.source=", "train.steps=32"), run_id="seed0")
    assert (again.predictions, again.steps["predict"]) == (longer.predictions, "reused")


def test_a_plan_leaves_no_run(project, tmp_path):
    sketch_run(project("data.ignore=age"))
    assert storage.children(f"{tmp_path}/storage/runs") == ["seed0", "seed1"]


def test_a_damaged_version_is_not_promoted_and_a_stranger_is_passed_over(project, tmp_path):
    registry = Registry.of(settings := project())
    storage.write(registry.uri("notes.txt"), b"")
    first, _ = registry.versions()
    for file in (tmp_path / "storage/models/colours" / first).glob("arrays/**/d/*"):
        file.write_bytes(file.read_bytes()[:-9])
    for promote in (lambda: promote_version(settings, first), lambda: roll_back(settings)):
        with pytest.raises(InputError, match="damaged"):
            promote()
    assert registry.champion().version != first


def test_a_file_that_is_renamed_during_a_listing_is_passed_over(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.part").touch()
    listed = storage.walk(str(tmp_path))
    first = next(listed)
    for file in tmp_path.iterdir():
        file.rename(file.with_suffix(".csv"))
    assert first.path.endswith(".part") and not list(listed)


def test_a_rehearsal_keeps_all_to_itself(project, tmp_path, monkeypatch):
    settings = project("predict.incremental=true", "train.steps=40", "name=fresh")
    shared = ("models", "results", "ledgers", "predictions")
    before = [contents(tmp_path / "storage" / name) for name in shared]
    with monkeypatch.context() as patch:
        patch.setenv(REHEARSE_VARIABLE, "1")
        rehearsed = whole_run(settings, run_id="try")
        assert whole_run(project("predict.incremental=true"), "predict", "p").rows["predict"] == 5
    assert not rehearsed.promoted and "would be promoted" in rehearsed.reason
    assert [contents(tmp_path / "storage" / name) for name in shared] == before
    with pytest.raises(InputError, match="try is a rehearsal"):
        whole_run(settings, run_id="try")
    real = whole_run(settings, run_id="real")
    assert (real.steps["train"], real.promoted, real.rows["predict"]) == ("ran", True, 5)
    assert whole_run(project("predict.incremental=true"), "predict", "q").rows["predict"] == 5
    clean(settings)
    assert not (tmp_path / "storage/runs/try").exists()


def test_two_incremental_runs_at_once_predict_each_file_once(project, monkeypatch):
    both_prepared, finish, summaries = threading.Barrier(2), units.finish, []

    def finish_slowly(*arguments):
        with contextlib.suppress(threading.BrokenBarrierError):
            both_prepared.wait(2)  # which the other reaches only if nothing holds it back
        return finish(*arguments)

    def run(run_id):
        summaries.append(whole_run(project("predict.incremental=true"), "predict", run_id))

    monkeypatch.setattr(units, "finish", finish_slowly)
    monkeypatch.setattr("tpuflow.launch.launcher._launch", launch_here)
    threads = [threading.Thread(target=run, args=[name]) for name in "ab"]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert sorted(summary.rows["predict"] for summary in summaries) == [0, 5]


@pytest.mark.parametrize("seed", range(3))
def test_no_sequence_of_commands_changes_a_foreign_file_or_a_result(project, tmp_path, seed):
    draw, root, fixed, done = random.Random(seed), tmp_path / "storage", {}, set()

    def train(run_id):
        return whole_run(project(f"train.steps={draw.choice([4, 8])}"), run_id=run_id)

    def rehearse(run_id):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(REHEARSE_VARIABLE, "1")
            train(run_id)

    def predict(run_id):
        write_csv(tmp_path / f"new/{draw.randrange(3)}.csv", customers(2, draw.randrange(2)))
        whole_run(project(f"predict.incremental={draw.random() < 0.5}"), "predict", run_id)

    def kill(_):
        run_id, arguments = f"killed{len(done)}", (tmp_path / "a.csv", root, *TINY, "train.steps=8")
        stop_at(5, *arguments, run_id=run_id)
        names.append(run_id)

    names = ["seed0", "a", "b", "march", "april"]
    commands = [train, rehearse, predict, predict, kill] * 2
    commands += [lambda _: roll_back(project()), lambda _: clean(project())] * 2
    for path in FOREIGN:
        storage.write(str(root / path), fixed.setdefault(root / path, b"mine"))
    for number, command in enumerate(draw.sample(commands, len(commands))):
        for folder in draw.sample(sorted(path for path in root.rglob("*") if path.is_dir()), 8):
            (folder / "notes.txt").write_bytes(fixed.setdefault(folder / "notes.txt", b"mine"))
        before = contents(root)
        try:
            command(draw.choice(names))
            done.add(number)
        except InputError:
            assert contents(root) == before
        assert {path: path.read_bytes() for path in fixed} == fixed
        ends = [*root.glob("predictions/*/_manifest.json"), *root.glob("models/*/*/model.json")]
        fixed |= {p: p.read_bytes() for end in ends for p in end.parent.rglob("*") if p.is_file()}
    assert len(done) > 5

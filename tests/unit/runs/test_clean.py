import json
import secrets
import threading
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from support.command import write_config
from support.data import customers, write_csv
from support.runs import LEARNER, prepared_run, settings_for, whole_run
from tpuflow.cli.main import app
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.layout import Layout
from tpuflow.preflight.orders import main_order
from tpuflow.preflight.preparation import prepare
from tpuflow.preflight.resolution import resolve, resolve_trial
from tpuflow.runs import claims, removal
from tpuflow.runs.cleaning import DAY, survey
from tpuflow.runs.job import PROGRESS_FILE
from tpuflow.runs.lock import hold_run_lock
from tpuflow.runs.progress_watchdog import ProgressRecord
from tpuflow.runs.registry import Registry

TABLE = ("data.label=plan", *LEARNER)


@pytest.fixture(params=["tmp_path", pytest.param("s3", marks=pytest.mark.full)])
def root(request):
    return f"{request.getfixturevalue(request.param)}/{secrets.token_hex(4)}"


def source(folder, number):
    return write_csv(folder / f"{number}.csv", customers(300, 1000 * number))


def age(run, days, is_finished=True):
    activity = claims.Activity(time=time.time() - days * DAY, is_finished=is_finished)
    activity.write(run.uri(claims.ACTIVITY_FILE))


def files(root):
    return {file.path for file in storage.walk(str(root))}


@pytest.mark.full
def test_it_shows_first_and_spares_models_predictions_and_the_champions_run(tmp_path):
    def run(number, *changes):
        settings = settings_for(source(tmp_path, number), tmp_path / "storage", *TABLE, *changes)
        return whole_run(settings, run_id=f"run{number}")

    def clean(*words):
        done = CliRunner().invoke(app, ["clean", str(config), *words, "--json"])
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    champion, loser = run(1), run(2, "promote.threshold=1.5")
    config, before = write_config(tmp_path, "unused"), files(tmp_path / "storage")
    assert champion.promoted and not loser.promoted and clean()["unused"] == []
    shown = clean("--days=0")
    assert [found["kind"] for found in shown["unused"]] == ["run", "dataset", "shards", "listings"]
    assert shown["kept"] == {"the run run1": "it trained the champion"}
    assert files(tmp_path / "storage") == before
    sizes = {path: (tmp_path / "storage" / path).stat().st_size for path in before}
    assert clean("--days=0", "--yes") == shown | {"removed": True}
    gone = before - files(tmp_path / "storage")
    assert sum(sizes[path] for path in gone) == shown["bytes"]
    assert {path.split("/")[0] for path in gone} == {"runs", "datasets", "shards", "listings"}
    assert Path(champion.report).exists() and not Path(loser.report).parent.exists()
    assert run(1).steps["prepare"] == "reused"
    with pytest.raises(InputError, match="holds finished predictions"):
        run(2, "promote.threshold=1.5")


def test_live_runs_and_those_of_other_names_keep_their_data(root, tmp_path):
    runs = {
        name: prepared_run(source(tmp_path, number), root, *TABLE, *changes, run_id=name)[0]
        for number, (name, *changes) in enumerate(
            [("old",), ("given-up",), ("between",), ("locked",), ("killed",), ("theirs", "name=x")]
        )
    }
    for name, run in runs.items():
        age(run, 1 if name == "between" else 50, is_finished=name in ("old", "theirs"))
    pulse = ProgressRecord(time=time.time() - 3600, mark=0, doing="step 9", is_child=True)
    pulse.write(runs["killed"].uri("jobs", "train", PROGRESS_FILE))
    with hold_run_lock(runs["locked"]):
        found = survey(Registry.of(runs["old"].settings), 0)
    assert [item.kind for item in found.unused[:2]] == ["unfinished run", "run"]
    removal.remove(found.unused)
    kept = ["between", "killed", "locked", "theirs"]
    assert storage.children(f"{root}/runs") == kept and len(found.unused) == 6
    assert [prepare(runs[name]).status for name in kept] == ["reused"] * 4


def test_no_shard_goes_while_a_run_prepares(tmp_path):
    old, _ = prepared_run(source(tmp_path, 1), tmp_path / "s", *TABLE)
    age(old, 50)
    main_order(resolve(settings_for(source(tmp_path, 2), tmp_path / "s", *TABLE), "train", "new"))
    found = survey(Registry.of(old.settings), 30)
    assert [item.kind for item in found.unused] == ["run", "dataset"] and "all shards" in found.kept


def test_a_sweep_and_its_trials_go_together(tmp_path):
    settings = settings_for(source(tmp_path, 1), tmp_path, "sweep.space.train.seed=[1, 2]")
    sweep = resolve(settings, "sweep", "wide")
    trial = resolve_trial(sweep, settings, "wide-trial1")
    age(sweep, 50, is_finished=False)
    assert survey(Registry.of(settings), 30).unused == []
    age(trial, 50, is_finished=False)
    age(sweep, 50)
    assert [item.kind for item in survey(Registry.of(settings), 30).unused] == ["run", "run"]


def test_a_run_waits_for_a_cleaning_but_not_for_one_that_died(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "LOOK_SECONDS", 0.01)
    layout, settings = (
        Layout(str(tmp_path / "s")),
        settings_for(source(tmp_path, 1), tmp_path / "s"),
    )
    claims.Activity(time=time.time() - claims.STALE_SECONDS).write(layout.cleaning("dead.json"))
    run = resolve(settings, "train", "one")
    with claims.cleaning(layout):
        (claiming := threading.Thread(target=main_order, args=[run])).start()
        claiming.join(0.5)
        assert claiming.is_alive()
    claiming.join(30)
    assert not claiming.is_alive()

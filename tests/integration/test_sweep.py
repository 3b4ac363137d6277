from pathlib import Path

import pytest

from support.command import result_of, write_config
from support.data import customers, write_csv
from support.runs import settings_for
from tpuflow.components.prepare import fanning
from tpuflow.core.errors import InputError
from tpuflow.data import file_parts
from tpuflow.preflight.checks import check_settings
from tpuflow.preflight.preparation import prepare
from tpuflow.preflight.resolution import resolve
from tpuflow.runs.sweep_space import applied, trials


def test_a_grid_holds_every_combination():
    settings = settings_for("x", "y", "sweep.space={train.seed: [1, 2], model: {name: [mlp, cnn]}}")
    pairs = [(trial["model.name"], trial["train.seed"]) for trial in trials(settings)]
    assert pairs == [("mlp", 1), ("mlp", 2), ("cnn", 1), ("cnn", 2)]


def test_an_override_wins_and_the_default_rate_follows_the_trial():
    changes = ("sweep.space={model.lora.rank: [1]}", "sweep.space.model.lora.rank=[0, 8]")
    settings = settings_for("x", "y", "model.init_from=z", *changes)
    derived = (applied(settings, trial).with_derived_defaults() for trial in trials(settings))
    assert [trial.train.learning_rate for trial in derived] == [5e-5, 3e-4]


def test_draws_are_seeded_and_spread_over_their_ranges():
    space = "{train.learning_rate: {min: 1e-5, max: 1e-1, log: true}, train.seed: {min: 1, max: 3}}"
    settings = settings_for("x", "y", f"sweep.space={space}", "sweep.trials=200")
    drawn = trials(settings)
    assert len(drawn) == 200 and drawn == trials(settings)
    assert 80 < sum(trial["train.learning_rate"] < 1e-3 for trial in drawn) < 120
    assert {trial["train.seed"] for trial in drawn} == {1, 2, 3}


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("{}", "is needed"),
        ("{train.learnin_rate: [1]}", "Did you mean 'learning_rate'"),
        ("{train.seed: 3}", "should be a list"),
        ("{data.test_share: [0.1, 0.2]}", "could not be compared"),
        ("{train.steps: [0, -1]}", "train.steps"),
    ],
)
def test_mistakes_are_found_before_anything_runs(space, message):
    with pytest.raises(InputError, match=message):
        check_settings(settings_for("x", "y", f"sweep.space={space}"), "sweep")


def test_shares_leave_nothing_for_the_prepare_step(tmp_path, monkeypatch):
    monkeypatch.setattr(file_parts, "PART_BYTES", 1000)
    source = write_csv(tmp_path / "a.csv", customers(300))
    run = resolve(
        settings_for(source, tmp_path, "data.label=plan", "launch.prepare_tasks=3"), "train", "a"
    )
    counts = []
    for share in fanning.shares(run):
        fanning.prepare_share(run, share)
        counts.append(len(made := set(tmp_path.glob("shards/*/manifest.json"))))
    assert counts == [4, 8, 11] and sum(prepare(run).rows.values()) == 300
    assert set(tmp_path.glob("shards/*/manifest.json")) == made and fanning.shares(run) == ["1/1"]


@pytest.mark.full
def test_the_best_on_validation_is_promoted_though_a_trial_fails(tmp_path):
    source = write_csv(tmp_path / "a.csv", customers(400))
    space = "sweep.space.train.learning_rate=[1e-9, 1e12, 1e-2]"
    config = write_config(tmp_path, source, "data.label=plan", space, "launch.prepare_tasks=2")
    result = result_of("run", config, "--pipeline", "sweep")
    slow, wild, good = result["trials"]
    assert (
        "diverged" in wild["error"]
        and good["validation"]["accuracy"] > slow["validation"]["accuracy"]
    )
    assert result["promoted"] and result["best_trial"] == 3 and result["model"] == good["model"]
    assert len(list(tmp_path.glob("storage/datasets/*"))) == 1
    assert {job.name for job in tmp_path.glob("storage/runs/*/jobs/*")} == {"train"}
    assert "diverged" in Path(result["report"]).read_text()

"""A schedule that is left alone, and the registry that it fills."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from support.command import result_of, tpuflow, write_config
from support.data import customers, write_csv
from support.runs import changed, launched, settings_for, whole_run
from support.vertex_server import VertexServer
from tpuflow.components.evaluate.work import evaluate
from tpuflow.components.promote import by_hand
from tpuflow.components.promote.work import promote
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.preflight.preparation import prepare
from tpuflow.runs.artifacts import Exported, Run
from tpuflow.runs.registry import Registry

TABLE = (
    *("data.label=plan", "data.id=code", "promote.metric=loss", "model.options.width=16"),
    *("train.steps=60", "checkpoint.every_steps=60", "train.learning_rate=0.01"),
)


def night(folder, run_id, *changes):
    return whole_run(
        settings_for(folder / "data", folder / "storage", *TABLE, *changes), run_id=run_id
    )


def champion(folder):
    return json.loads((folder / "storage/models/colours/champion.json").read_text())["version"]


@pytest.mark.full
def test_four_nights(tmp_path):
    source = write_csv(tmp_path / "data/monday.csv", customers(400))
    first = night(tmp_path, "first")
    assert first.promoted and launched == ["train"] and first.model.endswith(champion(tmp_path))

    os.utime(source, (0, 0))
    second = night(tmp_path, "second")
    assert not launched and not second.promoted and "is the champion already" in second.reason
    assert {name for name, how in second.steps.items() if how == "ran"} == {"resolve", "report"}
    assert (second.model, second.metrics, second.weights_sha256) == (
        first.model,
        first.metrics,
        first.weights_sha256,
    )
    assert pq.read_table(second.predictions).equals(pq.read_table(first.predictions))

    shards = {file: file.stat().st_mtime_ns for file in tmp_path.glob("storage/shards/*/*")}
    write_csv(tmp_path / "data/wednesday.csv", customers(100, 400))
    third = night(tmp_path, "third")
    assert launched == ["train"] and "the champion's" in third.reason
    assert all(file.stat().st_mtime_ns == time for file, time in shards.items())
    new = set(tmp_path.glob("storage/shards/*/[tv]*.parquet")) - set(shards)
    assert sorted(pq.read_table(list(new))["id"].to_pylist()) == [
        f"{n:05}" for n in range(400, 500)
    ]

    before = champion(tmp_path)
    fourth = night(tmp_path, "fourth", "train.learning_rate=1e-9")
    assert not fourth.promoted and "does not beat" in fourth.reason
    with pytest.raises(TpuflowError, match=r"diverged.*Lower train\.learning_rate"):
        night(tmp_path, "wild", "train.learning_rate=1e12")
    assert champion(tmp_path) == before

    times = source.stat()
    source.write_text(source.read_text().replace("basic", "BASIC"))
    os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert night(tmp_path, "fifth").steps["prepare"] == "ran" and launched == ["train"]


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Three models that nothing has promoted, from the worst to the best."""
    folder = tmp_path_factory.mktemp("versions")
    write_csv(folder / "data/a.csv", customers(400))
    runs = [night(folder, f"r{n}", f"train.steps={n}", "promote.threshold=0") for n in (1, 8, 60)]
    assert runs[0].metrics["loss"] > runs[1].metrics["loss"] > runs[2].metrics["loss"]
    return folder, runs


@pytest.fixture
def registry(versions):
    folder, runs = versions
    shutil.rmtree(folder / "storage/models/colours/promotions", ignore_errors=True)
    return folder, [Path(run.model).name for run in runs]


def test_of_runs_that_promote_at_once_the_best_ends_as_champion(versions, registry):
    def steps(summary):
        run = changed(
            Run.read(f"{versions[0]}/storage/runs/{summary.run_id}/run.json"), "promote.threshold="
        )
        prepared, exported = prepare(run), Exported(status="ran", uri=summary.model, step=1)
        return run, prepared, exported, evaluate(run, prepared, exported)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda found: promote(*found), list(map(steps, versions[1]))))
    history = Registry.of(settings_for("x", versions[0] / "storage")).promotions()
    losses = [promotion.metrics["loss"] for promotion in history]
    assert losses == sorted(set(losses), reverse=True) and champion(versions[0]) == registry[1][2]


def test_by_hand_and_a_schedule_does_not_undo_it(versions, registry):
    folder, names = registry
    settings = settings_for(folder / "data", folder / "storage", *TABLE)
    config = write_config(folder, folder / "data", *TABLE)
    assert (
        result_of("models", "promote", config, names[0])["version"] == champion(folder) == names[0]
    )
    by_hand.promote_version(settings, names[1])
    assert night(folder, "better").promoted
    assert result_of("models", "rollback", config)["version"] == champion(folder) == names[1]
    assert "has been replaced" in night(folder, "again").reason
    listed = result_of("models", "list", config)["versions"]
    assert [(v["version"], v["champion"]) for v in listed] == [(n, n == names[1]) for n in names]
    assert (
        listed[2]["metrics"] == versions[1][2].metrics
        and listed[2]["settings"]["train"]["steps"] == 60
    )
    assert by_hand.roll_back(settings).version == names[0]
    with pytest.raises(InputError, match="no earlier champion"):
        by_hand.roll_back(settings)
    assert "Did you mean" in tpuflow("models", "promote", config, names[0][:-1]).stderr


def test_the_vertex_registry_follows_the_champion(registry):
    folder, names = registry
    with VertexServer() as server:
        settings = settings_for("x", folder / "storage", *server.settings, "vertex.model_id=churn")
        for name in (names[0], names[0], names[1]):
            by_hand.promote_version(settings, name)
        assert [Path(model["versionDescription"]).name for model in server.models] == names[:2]
        assert ["default" in model["versionAliases"] for model in server.models] == [False, True]
        by_hand.roll_back(settings)
        assert ["default" in model["versionAliases"] for model in server.models] == [True, False]
        shutil.copytree(folder / "storage", folder / "staging")
        with pytest.raises(InputError, match=r"vertex\.model_id: .* follows another storage"):
            staging = settings.model_copy(update={"storage": str(folder / "staging")})
            by_hand.promote_version(staging, names[1])
        assert ["default" in model["versionAliases"] for model in server.models] == [True, False]

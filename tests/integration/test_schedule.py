"""Nights of a schedule on a table that is partitioned by date."""

import datetime
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from support.command import result_of, tpuflow, write_config
from support.data import write_day
from support.runs import LEARNER, launched, settings_for, whole_run
from support.webhook import Webhook
from tpuflow.components.notify.component import notify
from tpuflow.components.promote import by_hand
from tpuflow.config.run_form import as_document
from tpuflow.core.errors import InputError
from tpuflow.runs.registry import Registry

FIRST, WINDOW = datetime.date(2025, 12, 20), 7
ORDERS = ("data.label=returned", "data.id=order", "data.time=dt", f"data.window_days={WINDOW}")
ORDERS += (*LEARNER, "promote.metric=loss", "train.batch_size=64", "train.learning_rate=0.03")


def day(number):
    return FIRST + datetime.timedelta(number)


class Schedule:
    def __init__(self, folder, hook=None):
        self.folder, self.data, self.hook, self.count = folder, folder / "orders", hook, 0
        self.changes = (*ORDERS, f"predict.source={self.data}/dt={{date}}/")
        self.changes += ("notify.webhook=ALERTS_URL",) if hook else ()
        self.registry = Registry.of(self.settings())

    def settings(self, *changes):
        return settings_for(
            f"{self.data}/dt={{date}}/", self.folder / "storage", *self.changes, *changes
        )

    def night(self, number, *changes, pipeline="train", **form):
        self.count += 1
        settings, job = self.settings(*changes), f"job-{self.count}"
        given = {"default_run_id": job, "scheduled_time": f"{day(number)}T03:00:00Z"}
        try:
            return whole_run(settings, pipeline, job, given=given, **form)
        finally:
            if self.hook:
                notify(as_document(settings), job, pipeline)


@pytest.mark.full
@pytest.mark.parametrize("nights", [5, pytest.param(30, marks=pytest.mark.long)])
def test_nights(tmp_path, monkeypatch, nights):
    with Webhook() as hook:
        monkeypatch.setenv("ALERTS_URL", hook.url)
        schedule, alarms = Schedule(tmp_path, hook), 0
        for number in range(1 - WINDOW, 0):
            write_day(schedule.data, day(number))
        for number in range(nights):
            # A read of any day outside the window would stop the run.
            for outside in (number - WINDOW, number + 1):
                write_day(schedule.data, day(outside)).write_bytes(b"\xff\x00" * 99)
            if number == nights // 2:
                champion = schedule.registry.champion()
                write_day(schedule.data, day(number), scale=100)
                with pytest.raises(
                    InputError, match=rf"data.source: amount .* around {day(number)}"
                ):
                    schedule.night(number)
                [message] = hook.taken()
                assert message["events"] == ["failure", "drift"] and list(message["drift"]) == [
                    "amount"
                ]
                assert not launched and schedule.registry.champion() == champion
            write_day(schedule.data, day(number))
            result = schedule.night(number)
            assert result.date == str(day(number)) and launched[0] == "train"
            assert (
                sum(result.rows[split] for split in ("train", "validation", "test")) == 150 * WINDOW
            )
            ids = pq.read_table(result.predictions)["id"].to_pylist()
            assert ids == [f"{day(number)}-{at}" for at in range(150)]
            events = [event for message in hook.taken() for event in message["events"]]
            assert events == ["drift"] * bool(result.drift) + ["promotion"] * result.promoted
            alarms += bool(result.drift)
        again = schedule.night(nights - 1)
        assert not launched and not again.promoted and not hook.taken()
        assert {step for step, how in again.steps.items() if how == "ran"} <= {
            "resolve",
            "promote",
            "report",
        }
    print(f"{alarms} false alarms, and {len(schedule.registry.promotions())} promotions")
    assert alarms <= 1


@pytest.fixture(scope="module")
def first_night(tmp_path_factory):
    schedule = Schedule(tmp_path_factory.mktemp("first"))
    for number in range(-WINDOW - 1, 3):
        write_day(schedule.data, day(number))
    assert schedule.night(0).promoted
    return schedule.folder


@pytest.fixture
def schedule(first_night, tmp_path):
    found = Schedule(shutil.copytree(first_night, tmp_path / "copy"))
    found.count = 1
    return found


def test_a_bad_day_stops_training_for_as_long_as_it_is_in_the_window(schedule):
    write_day(schedule.data, day(-3), scale=100)
    with pytest.raises(InputError, match=rf"amount .* stretch of rows around {day(-3)}"):
        schedule.night(1)
    assert not launched


def test_data_to_predict_is_checked_and_the_report_shows_it(schedule):
    write_day(schedule.data, day(1), scale=100)
    write_day(schedule.data, day(2), scale=2.5)
    for number, mode in ((1, "auto"), (2, "stop")):
        with pytest.raises(InputError, match=r"predict\.source: amount"):
            schedule.night(number, f"data.drift={mode}", pipeline="predict")
    assert not schedule.night(1, "data.drift=ignore", pipeline="predict").drift
    mild = schedule.night(2, pipeline="predict")
    assert list(mild.drift) == ["amount"] and any(
        "amount has shifted" in it for it in mild.warnings
    )
    answers, page = (
        pq.read_table(mild.predictions)["prediction"].to_pylist(),
        Path(mild.report).read_text(),
    )
    assert f"<th>yes</th><td>{answers.count('yes') / 150:.1%}" in page and "<h2>Drift" in page


def winning(schedule, monkeypatch):
    from tpuflow.components.promote import work

    monkeypatch.setattr(work, "judge", lambda *_: (True, "it is the best"))
    return schedule.registry.champion().version


@pytest.mark.full
def test_only_a_gross_shift_holds_a_promotion_back(schedule, monkeypatch):
    champion = winning(schedule, monkeypatch)
    write_day(schedule.data, day(1), scale=100)
    held = schedule.night(1, "data.drift=warn")
    assert held.candidate and "gross shift in amount" in held.reason
    assert schedule.registry.champion().version == champion
    write_day(schedule.data, day(1), scale=2.5)
    mild = schedule.night(1)
    assert mild.promoted and list(mild.drift) == ["amount"]


@pytest.mark.full
def test_experiments_old_dates_and_manual_mode_leave_candidates(schedule, monkeypatch):
    champion = winning(schedule, monkeypatch)
    for number, changes, form, said in (
        (1, (), {"seed": 7}, "form changed train.seed"),
        (1, (), {"overrides": "data.ignore=age"}, "form changed data.ignore"),
        (-1, (), {}, f"it is of {day(-1)}, and the champion of {day(0)}"),
        (1, ("promote.mode=manual",), {}, "promote.mode is manual"),
    ):
        result = schedule.night(number, *changes, **form)
        assert result.candidate and not result.promoted and said in result.reason
        assert (
            champion in json.loads(Path(result.predictions, "_manifest.json").read_text())["model"]
        )
    config = write_config(schedule.folder, "x")
    assert sum(it["candidate"] for it in result_of("models", "list", config)["versions"]) == 4
    version = Path(result.model).name
    result_of("models", "promote", config, version, "--reason=checked", "--set=promote.by=ops")
    assert schedule.night(1, seed=7, overrides="promote.mode=auto").promoted
    assert schedule.night(2, accelerator="cpu-2", overrides="train.log_every=5").promoted
    history = result_of("models", "history", config)["promotions"]
    assert (history[1]["version"], history[1]["by"], history[1]["reason"]) == (
        version,
        "ops",
        "checked",
    )
    assert all(it["by"] and datetime.datetime.fromisoformat(it["time"]).tzinfo for it in history)


def test_a_retired_champion_lets_a_changed_schema_train(schedule):
    settings, champion = schedule.settings(), schedule.registry.champion().version
    for file in schedule.data.glob("*/*.csv"):
        file.write_text(file.read_text().replace("age,", "years,", 1))
    with pytest.raises(InputError, match="tpuflow models retire"):
        schedule.night(1)
    by_hand.retire(settings)
    with pytest.raises(InputError, match="there is no champion"):
        schedule.night(1, pipeline="predict")
    assert by_hand.roll_back(settings).version == champion
    by_hand.retire(settings)
    assert schedule.night(1).promoted
    assert by_hand.roll_back(settings).version == champion


@pytest.mark.full
def test_a_backfill_does_each_date_once_and_its_runs_can_be_read(schedule, monkeypatch):
    config = write_config(
        schedule.folder,
        f"{schedule.data}/dt={{date}}/",
        *schedule.changes,
        "notify.webhook=ALERTS_URL",
    )
    write_day(schedule.data, day(2), scale=100)
    command = ("backfill", config, "--pipeline=predict", f"--from={day(1)}", f"--to={day(2)}")
    with Webhook() as hook:
        monkeypatch.setenv("ALERTS_URL", hook.url)
        done = tpuflow(*command, "--parallel=2", "--json")
    good, bad = json.loads(done.stdout)["runs"]
    assert (done.returncode, good["state"], bad["state"]) == (1, "succeeded", "failed")
    [message] = hook.messages
    assert (message["run_id"], message["date"], message["step"]) == (
        bad["run_id"],
        str(day(2)),
        "prepare",
    )
    shown = result_of("runs", "show", config, bad["run_id"])
    assert (
        shown["state"] == "failed" and shown["error"] == f"The step prepare failed.\n{bad['error']}"
    )
    assert "Error: predict.source: amount" in tpuflow("runs", "logs", config, bad["run_id"]).stdout
    write_day(schedule.data, day(2))
    assert [it["was_done"] for it in result_of(*command)["runs"]] == [True, False]
    listed = result_of("runs", "list", config)["runs"]
    assert [(it["date"], it["state"]) for it in listed] == [
        (str(day(n)), "succeeded") for n in (2, 1, 0)
    ]
    compared = result_of("runs", "compare", config, good["run_id"], bad["run_id"])
    assert compared["results"]["rows.predict"] == [150, 150] and list(compared["settings"]) == [
        "predict.source"
    ]
    stored = b"".join(
        it.read_bytes() for it in (schedule.folder / "storage").rglob("*") if it.is_file()
    )
    assert b"s3cr3t" not in stored

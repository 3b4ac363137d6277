"""What stands between a notice and its checkpoint, and what a save that is cut short costs."""

import os
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from support.runs import prepared_run, stop_at, stopping_at, train
from support.servers import eventually
from tpuflow.checkpoints import catalogue, probing
from tpuflow.core.errors import Interrupted, TpuflowError
from tpuflow.runs.metrics_log import read_metrics, read_validation
from tpuflow.runs.warnings import warnings_of
from tpuflow.training import loop, monitor, saving, validation


def saved(run):
    return [(found.step, bool(found.validation)) for found in catalogue.checkpoints(run)]


def before_each(patch, owner, name, action):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *given: (action(*given), original(*given))[1])


@pytest.mark.full
def test_no_step_is_queued_behind_a_long_one(photos, tmp_path, monkeypatch):
    fitted, losses, queued = loop._fitted, [], []

    @jax.jit
    def delayed(loss):
        busy = jax.lax.fori_loop(0, 20, lambda _, it: jnp.sin(it @ it), jnp.full((256, 256), loss))
        return loss + 0 * busy[0, 0]

    def slowed(*arguments):
        found = fitted(*arguments)

        def step(*given):
            queued.append(sum(not loss.is_ready() for loss in losses))
            state, metrics = found.step(*given)
            losses.append(delayed(metrics["loss"]))
            return state, metrics | {"loss": losses[-1]}

        return found._replace(step=step)

    monkeypatch.setattr(loop, "_fitted", slowed)
    monkeypatch.setattr(monitor, "MAX_QUEUED_STEP_SECONDS", 0)
    run = stop_at(3, photos, tmp_path)
    assert queued == [0, 0, 0] and saved(run) == [(3, False)]


def test_a_notice_during_validation_finds_the_step_saved_and_no_other_runs(
    photos, tmp_path, monkeypatch
):
    run, _ = prepared_run(photos, tmp_path)

    def preempted(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        assert eventually(lambda: saved(run), 30) == [(4, False)]

    before_each(monkeypatch, validation.Validator, "__call__", preempted)
    with pytest.raises(Interrupted, match="saved step 4"):
        train(photos, tmp_path)
    assert saved(run) == [(4, True)] and read_metrics(run)[-1]["step"] == 4


@pytest.mark.full
@pytest.mark.long
@pytest.mark.parametrize("step", [8, 12])
def test_a_run_that_dies_in_validation_ends_like_an_unbroken_one(photos, tmp_path, step):
    changes = ("model.name=support.own:Net", "checkpoint.keep=1")
    run, _ = prepared_run(photos, tmp_path, *changes)

    def killed(_, now, __):
        if now == step:
            eventually(lambda: (step, False) in saved(run), 30)
            raise SystemExit

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        before_each(patch, validation.Validator, "__call__", killed)
        train(photos, tmp_path, *changes)
    assert train(photos, tmp_path, *changes)[1].resumed_from_step == step
    unbroken, _ = train(photos, tmp_path, *changes, run_id="unbroken")
    ours, theirs = (
        [it.model_dump(exclude={"files"}) for it in catalogue.checkpoints(each)]
        for each in (run, unbroken)
    )
    assert ours == theirs and read_validation(run) == read_validation(unbroken)


@pytest.mark.full
def test_a_first_save_waits_for_no_compile_and_no_probe(photos, tmp_path, monkeypatch):
    changes = ("model.name=support.own:Net", "model.options.widths=[19]")  # which is new to JAX
    run, _ = prepared_run(photos, tmp_path, *changes)
    events = []

    def compiled(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            events.append(fun_name)

    def probing_begins(*_):
        eventually(lambda: saved(run), 30)
        events.append("saved")

    before_each(monkeypatch, saving.Saver, "save", lambda *_: events.append("saving"))
    before_each(monkeypatch, probing.Probe, "fields", probing_begins)
    jax.monitoring.register_event_duration_secs_listener(compiled)
    try:
        stop_at(2, photos, tmp_path, *changes)
    finally:
        jax.monitoring.unregister_event_duration_listener(compiled)
    assert events[events.index("saving") :][:3] == ["saving", "saved", "jit(_outputs)"]
    assert catalogue.checkpoints(run)[0].probe


@pytest.mark.full
def test_a_save_that_never_ends_costs_no_earlier_checkpoint(photos, tmp_path, monkeypatch):
    run = stop_at(2, photos, tmp_path, "checkpoint.keep=1")
    earlier = catalogue.checkpoints(run)

    def cut_short(uri):
        assert any(Path(uri).iterdir()) and catalogue.checkpoints(run) == earlier
        raise OSError("the host is gone")

    monkeypatch.setattr(saving, "describe_files", cut_short)
    with pytest.raises(TpuflowError, match="the host is gone"), stopping_at(3):
        train(photos, tmp_path, "checkpoint.keep=1")
    assert catalogue.checkpoints(run) == earlier and not catalogue.damage_of(run, earlier[0])


@pytest.mark.full
@pytest.mark.parametrize(("capacity", "warnings"), [("spot", 1), ("on-demand", 0)])
def test_a_save_that_outlasts_a_spot_notice_is_warned_of_once(
    photos, tmp_path, monkeypatch, capacity, warnings
):
    monkeypatch.setattr(saving, "SPOT_NOTICE_SECONDS", 0)
    run, _ = train(photos, tmp_path, f"launch.capacity={capacity}")
    assert sum("last periodic checkpoint" in text for text in warnings_of(run)) == warnings

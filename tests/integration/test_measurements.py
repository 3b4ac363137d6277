import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.language import DECODER
from support.runs import stop_at, train
from tpuflow.checkpoints import catalogue
from tpuflow.runs.metrics_log import read_metrics
from tpuflow.training import loop, saving, throughput


@pytest.mark.full
@pytest.mark.long
def test_tensorboard_reads_each_step_once_after_work_was_lost(tmp_path):
    arguments = ("synthetic", tmp_path, *DECODER, "train.profile=6-7")
    run, _ = train(*arguments, "train.steps=8")
    lost = read_metrics(run)[-1]
    catalogue.remove_checkpoint(run, 8)
    train(*arguments)
    lines, events = read_metrics(run), EventAccumulator(run.uri("tensorboard")).Reload()
    scalars = [(event.step, pytest.approx(event.value)) for event in events.Scalars("loss")]
    assert scalars == [(line["step"], line["loss"]) for line in lines] and len(lines) == 12
    assert [event.step for event in events.Scalars("validation/loss")] == [4, 8, 12]
    assert list(tmp_path.glob("runs/one/tensorboard/plugins/profile/*/*.xplane.pb"))
    useful = sum(line["step_seconds"] - line["input_wait_seconds"] for line in lines)
    assert lines[-1]["goodput"] == pytest.approx(useful / lines[-1]["job_seconds"])
    assert lines[4]["job_seconds"] > lost["job_seconds"]


@pytest.mark.full
def test_waits_are_put_down_to_their_cause(tmp_path, monkeypatch):
    host_batches, save = loop.host_batches, saving.Saver.save

    def slow_batches(*arguments):
        for number, batch in enumerate(host_batches(*arguments), 1):
            time.sleep(number == 1)
            yield batch

    monkeypatch.setattr(loop, "host_batches", slow_batches)
    monkeypatch.setattr(saving.Saver, "save", lambda *given: (time.sleep(1), save(*given)))
    monkeypatch.setattr(throughput, "_peak_flops", lambda _: 1e9)
    run, _ = train("synthetic", tmp_path, *DECODER, "train.steps=6")
    lines = read_metrics(run)
    assert lines[0]["input_wait_seconds"] > 0.5
    assert [line["checkpoint_stall_seconds"] >= 1 for line in lines] == [0, 0, 0, 0, 1, 0]
    weights = 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 64 * 32) + 384 * 32
    for line in lines:
        assert line["tokens_per_second"] * line["step_seconds"] == pytest.approx(16 * 32)
        flops = line["tokens_per_second"] * (6 * weights + 6 * 2 * 32 * 32)
        assert line["mfu"] == pytest.approx(flops / 1e9)


def test_the_clock_saves_too_but_cannot_push_out_the_best(photos, tmp_path):
    changes = ("checkpoint.every_minutes=1e-9", "checkpoint.keep=2", "checkpoint.every_steps=4")
    run = stop_at(7, photos, tmp_path, *changes)
    saved = catalogue.checkpoints(run)
    assert [(found.step, bool(found.validation)) for found in saved] == [(4, 1), (6, 0), (7, 0)]

"""What `max_cost_usd` and `deadline_hours` go by, before and after a run has been timed."""

import json

import pytest
import yaml

from support.language import DECODER
from support.runs import changed, mesh_of, prepared_run, settings_for, stop_at, train
from tpuflow.cli.main import main
from tpuflow.config import overrides
from tpuflow.config.settings_file import settings_from
from tpuflow.core import storage
from tpuflow.core.manifests import fingerprint
from tpuflow.planner import compiler, slices, text
from tpuflow.planner.planner import make_plan
from tpuflow.preflight import planning
from tpuflow.preflight.preparation import prepare
from tpuflow.preflight.sketching import sketch_run
from tpuflow.runs.metrics_log import read_metrics
from tpuflow.runs.plan import Plan
from tpuflow.runs.timings import Timing, add_timing, timings_of
from tpuflow.runs.warnings import warnings_of
from tpuflow.training import loop

LLAMA = {
    "name": "llama",
    "accelerator": "v6e-16",
    "data": {"source": "synthetic", "length": 8192},
    "model": {"name": "decoder", "size": "llama3-8b"},
    "train": {"steps": 3600, "batch_size": 32},
}
HOURLY = 16 * 2.7


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    monkeypatch.setattr(compiler.Compiler, "ask", lambda *_: None)


@pytest.fixture
def llama(tmp_path):
    def sketched(*changes):
        document = LLAMA | {"storage": str(tmp_path)}
        return sketch_run(settings_from(document, overrides.parse(changes)))

    return sketched


@pytest.fixture
def alone(monkeypatch):
    """The comparison with other chips takes most of a plan's time."""
    monkeypatch.setattr(slices, "best_of_each", lambda *_: [])


def finish(sketched, plan, seconds, run_id="first"):
    """Leave what a run of this plan would, had its steps taken so long."""
    settings, spec = sketched
    timing = Timing(
        run_id=run_id,
        chip=plan.accelerator.split("-")[0],
        accelerator=plan.accelerator,
        batch_size=settings.train.global_batch,
        length=spec.preprocessing.row.length,
        mesh=tuple(plan.mesh.values()),
        remat=plan.remat,
        accumulation=plan.accumulation,
        step_seconds=seconds,
    )
    add_timing(settings, spec, timing)


def test_a_limit_goes_by_the_cautious_figure_until_a_run_has_been_timed(llama, alone):
    before = make_plan(*llama())
    cautious = HOURLY * (1.9 * before.step_seconds + 0.25)  # 3,600 steps make seconds hours
    assert before.ranges["cost_usd"][1] == pytest.approx(cautious)
    assert "cautious figure" in text.as_text(before) and not before.measured_runs
    assert not make_plan(*llama(f"max_cost_usd={cautious * 1.01}")).refusal
    limited = llama(f"max_cost_usd={cautious * 0.99}")
    assert "1.9 times the estimate" in make_plan(*limited).refusal

    finish(limited, before, seconds := 1.2 * before.step_seconds)
    after = make_plan(*limited)
    assert not after.refusal and after.measured_runs == ("first",)
    assert (after.step_seconds, after.cost_usd) == pytest.approx((seconds, HOURLY * seconds))
    assert after.ranges["hours"][1] == pytest.approx(1.1 * seconds + 0.25)
    assert "measured 1.2 times the estimate, in the run first" in text.as_text(after)

    finish(limited, before, 3 * before.step_seconds, "slow")
    assert "by their measured time" in make_plan(*limited).refusal


def test_a_tiny_job_is_told_that_starting_is_what_it_cannot_afford(llama, alone):
    refusal = make_plan(*llama("train.steps=1", "max_cost_usd=5")).refusal
    assert f"15 minutes to start, compile and save, which is ${HOURLY / 4:.3g}" in refusal
    assert "train.steps" not in refusal
    assert "train.steps" in make_plan(*llama("max_cost_usd=50")).refusal


@pytest.mark.full
def test_a_timing_carries_over_to_other_slices_and_lengths_but_not_chips_or_models(llama, alone):
    near = [("accelerator=v6e-32", "train.batch_size=64"), ("data.length=2048",)]
    far = [("accelerator=v5p-32",), ("model.size=llama3-1b",), ("train.quantize=int8",)]
    before = {changes: make_plan(*llama(*changes)) for changes in [(), *near, *far]}
    finish(llama(), before[()], 1.5 * before[()].step_seconds)
    for changes in near:
        seconds, plan = 1.5 * before[changes].step_seconds, make_plan(*llama(*changes))
        assert plan.step_seconds == pytest.approx(seconds)
        assert plan.ranges["step_seconds"][1] == pytest.approx(1.25 * seconds)
    assert all(make_plan(*llama(*changes)) == before[changes] for changes in far)


@pytest.mark.full
def test_auto_takes_fewer_chips_once_the_step_has_proved_fast(llama):
    sketched = llama("accelerator=v6e-auto", "deadline_hours=4")
    before = make_plan(*sketched)
    smaller = make_plan(*llama())
    assert smaller.hours < 4 and before.chips > smaller.chips and before.ranges["hours"][1] <= 4
    finish(sketched, smaller, smaller.step_seconds)
    after = make_plan(*sketched)
    assert after.chips == smaller.chips and after.ranges["hours"][1] <= 4
    refusal = make_plan(
        *llama("accelerator=v6e-auto", "deadline_hours=0.2", "train.steps=1")
    ).refusal
    assert refusal.startswith("deadline_hours: ") and "15 minutes to start" in refusal


def test_only_the_latest_timings_count_and_damaged_ones_do_not(llama, alone, tmp_path):
    plan = make_plan(*(sketched := llama()))
    finish(sketched, plan.model_copy(update={"accelerator": "v5e-16"}), 1, "elsewhere")
    for run_id in "abcdefc":
        finish(sketched, plan, 1, run_id)
    assert [it.run_id for it in timings_of(*sketched)] == ["elsewhere", *"bdefc"]
    [path] = tmp_path.glob("results/timings/*")
    path.write_text(path.read_text().replace('"step_seconds": 1.0', '"step_seconds": 0.1'))
    assert make_plan(*sketched) == plan


@pytest.mark.full
def test_a_finished_run_calibrates_the_next_plan_by_its_own_steps(tmp_path, alone):
    arguments = ("synthetic", tmp_path, *DECODER, "train.steps=16")
    sketched = sketch_run(settings_for(*arguments))
    stop_at(3, *arguments)
    assert not make_plan(*sketched).measured_runs
    run, _ = train(*arguments)
    seconds = [line["step_seconds"] for line in read_metrics(run) if line["step"] > 4]
    plan = make_plan(*sketch_run(settings_for(*arguments, "train.remat=none")))
    assert plan.measured_runs == ("one",)
    assert plan.step_seconds == pytest.approx(sum(seconds) / len(seconds))


@pytest.mark.full
def test_a_cpu_that_stands_in_for_a_tpu_calibrates_nothing(photos, tmp_path):
    run, dataset = prepared_run(photos, tmp_path)
    loop.train(
        changed(run, "accelerator=v5e-1", "train.precision=float32"), dataset, mesh_of(run.settings)
    )
    assert len(read_metrics(run)) == 12 and not (tmp_path / "results/timings").exists()


@pytest.mark.full
def test_a_named_accelerator_that_may_miss_the_deadline_is_warned_of(photos, tmp_path, alone):
    run, _ = prepared_run(photos, tmp_path, "accelerator=v5e-1", "deadline_hours=0.1")
    planned = planning.plan(run, prepare(run))
    assert not planned.plan.refusal and planned.plan.hours < 0.1
    assert "The run may miss deadline_hours, 0.1" in warnings_of(run)


@pytest.mark.full
def test_the_command_reads_a_bucket_only_when_asked(
    gs, llama, alone, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (config := tmp_path / "llama.yaml").write_text(
        yaml.safe_dump(LLAMA | {"storage": f"{gs}/plan"})
    )
    finish(llama(), make_plan(*llama()), 7)
    storage.copy_folder(str(tmp_path / "results"), f"{gs}/plan/results")
    plans = []
    for flags in ([], ["--read-bucket"]):
        with pytest.raises(SystemExit):
            main(["plan", str(config), "--json", *flags])
        plans.append(json.loads(capsys.readouterr().out))
    assert "--read-bucket" in plans[0]["basis"] and plans[1]["step_seconds"] == pytest.approx(7)


def test_a_plan_stored_without_a_basis_opens(llama, alone, tmp_path):
    fields = json.loads(make_plan(*llama()).to_bytes())
    for name in ("basis", "measured_runs", "seal"):
        del fields[name]
    (path := tmp_path / "plan.json").write_text(json.dumps(fields | {"seal": fingerprint(fields)}))
    assert "seconds a step" in text.as_markdown(Plan.read(str(path)))


def test_on_spot_a_state_too_large_for_the_notice_is_named(llama, alone):
    [said] = make_plan(*llama("launch.capacity=spot")).advice
    assert "too large to be saved within a Spot notice" in said and "periodic checkpoint" in said
    assert f"{12 * 8.03e9 / 2**30:.1f}" in said
    adapted = llama("launch.capacity=spot", "model.lora.rank=8", "data.length=1024")
    assert not any("notice" in line for line in make_plan(*adapted).advice)

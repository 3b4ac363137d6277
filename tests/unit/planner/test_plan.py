import importlib.metadata
import json

import pytest
import yaml

from support.command import benchmark, sets, tpuflow
from support.runs import prepared_run, settings_for
from tpuflow.checkpoints import model_reuse
from tpuflow.config import availability, overrides
from tpuflow.config.chips import CHIPS
from tpuflow.config.settings_file import settings_from
from tpuflow.core.errors import InputError
from tpuflow.core.schema import Column, Preprocessing, Schema
from tpuflow.data import preparing as datasets
from tpuflow.launch.training import train
from tpuflow.models.spec import specify
from tpuflow.planner import compiler, prices, search, slices, text
from tpuflow.planner.alternatives import alternatives
from tpuflow.planner.planner import make_plan
from tpuflow.planner.planner import settings_for as planned_settings
from tpuflow.planner.prices import price_list
from tpuflow.planner.workload import Workload
from tpuflow.preflight import checks, planning
from tpuflow.preflight.preparation import prepare
from tpuflow.preflight.sketching import sketch_run

GIB = 2**30
LLAMA = {
    "name": "llama",
    "accelerator": "v6e-16",
    "data": {"source": "synthetic", "length": 8192},
    "model": {"name": "decoder", "size": "llama3-8b"},
}


@pytest.fixture
def llama(tmp_path):
    def sketched(*changes):
        return sketch_run(
            settings_from(LLAMA | {"storage": str(tmp_path)}, overrides.parse(changes))
        )

    return sketched


@pytest.fixture
def no_libtpu(monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: version(name.replace("libtpu", "absent-libtpu"))
    )


def changed(settings, changes):
    return settings_from(settings.model_dump(), changes.items())


def make_plan_with(monkeypatch, sketched, answer):
    monkeypatch.setattr(compiler.Compiler, "ask", lambda _, program, job, __: answer(program, job))
    return make_plan(*sketched)


def test_every_chip_has_traits_and_a_price():
    assert CHIPS.keys() == {"cpu", *price_list()["chips"]}


@pytest.mark.parametrize(
    ("size", "accelerator", "length", "train", "compiled_gib"),
    [
        ("llama3-1b", "v5e-16", 2048, "batch_size: 64, remat: full", 2.8),
        ("llama3-1b", "v5e-8", 2048, "batch_size: 128, remat: full, mesh: {data: 8}", 25.28),
        ("llama3-8b", "v6e-8", 4096, "batch_size: 256, remat: full, accumulation: 2", 47.22),
        ("llama3-8b", "v6e-8", 4096, "batch_size: 128, remat: full, mesh: {tensor: 2}", 61.32),
        ("llama3-8b", "v5p-16", 8192, "batch_size: 16, remat: none", 172.11),
        ("llama3-8b", "v4-64", 8192, "batch_size: 128, remat: qkv", 37.5),
        ("llama3-70b", "v5p-128", 8192, "batch_size: 128, remat: full", 45.5),
    ],
)
def test_the_cheap_model_is_near_the_compilers_figures(
    llama, size, accelerator, length, train, compiled_gib
):
    given = {"mesh": {"tensor": 1}, "accumulation": 1} | yaml.safe_load(f"{{{train}}}")
    settings, spec = llama(
        f"model.size={size}",
        f"accelerator={accelerator}",
        f"data.length={length}",
        f"train={given}",
    )
    found = search.estimate(settings, Workload(spec))
    assert found.candidate.bytes / GIB == pytest.approx(compiled_gib, rel=0.1)


TINY_LLAMA = (
    "{width: 2048, depth: 22, heads: 32, kv_heads: 4, hidden: 5632, vocabulary: 32000, tied: false}"
)


@pytest.mark.parametrize(
    ("model", "accelerator", "length", "rows", "maxtext_gib"),
    [
        (f"{{name: decoder, options: {TINY_LLAMA}}}", "v5e-16", 2048, 64, 2.65),
        ("{name: decoder, size: llama3-8b}", "v6e-16", 8192, 32, 15.46),
        ("{name: decoder, size: llama3-70b}", "v5p-128", 8192, 128, 44.52),
    ],
)
def test_the_estimate_is_near_what_the_compiler_gave_maxtext(
    llama, model, accelerator, length, rows, maxtext_gib
):
    train = f"train={{batch_size: {rows}, remat: full, accumulation: 1, mesh: {{tensor: 1}}}}"
    settings, spec = llama(
        f"model={model}", f"accelerator={accelerator}", f"data.length={length}", train
    )
    found = search.estimate(settings, Workload(spec)).candidate.bytes / GIB
    print(f"{found:.2f} GiB")
    assert found == pytest.approx(maxtext_gib, rel=0.15)


@pytest.mark.parametrize(
    ("size", "accelerator", "chips", "base", "bytes_each"),
    [
        ("llama3-8b", "v6e-1", 1, "auto", 2),
        ("llama3-70b", "v6e-8", 8, "auto", 2),
        ("llama3-70b", "v6e-4", 4, "int8", 1),
        ("llama3-8b", "v5e-1", 1, "int4", 0.625),
    ],
)
def test_lora_fits_few_chips(llama, no_libtpu, size, accelerator, chips, base, bytes_each):
    changes = f"model.size={size}", f"model.lora={{rank: 16, base: {base}}}", "data.length=2048"
    plan = make_plan(*llama(*changes, f"accelerator={accelerator}", f"train.batch_size={chips}"))
    print(f"{plan.bytes_per_chip / GIB:.2f} of {plan.chip_bytes / GIB:.2f} GiB, remat {plan.remat}")
    layers, tables, adapters = (
        (6.98e9, 1.05e9, 42e6) if size == "llama3-8b" else (68.45e9, 2.1e9, 207e6)
    )
    assert plan.fits and not plan.refusal
    assert chips * plan.memory["weights"] == pytest.approx(
        bytes_each * layers + 2 * tables + 4 * adapters, 0.01
    )


@pytest.mark.parametrize(
    ("model", "batch_size", "remat", "compiled_gib", "giga_flops"),
    [("vit", 8192, "full", 26.17, 35.1), ("cnn", 4096, "none", 68.15, None)],
)
def test_a_traced_model_has_its_published_work_and_about_its_memory(
    model, batch_size, remat, compiled_gib, giga_flops
):
    chosen = {"name": model, "size": "base" if model == "vit" else "large"}
    train = {"batch_size": batch_size, "remat": remat, "accumulation": 1, "mesh": {"tensor": 1}}
    settings = settings_from(
        {"name": "x", "accelerator": "v5e-4", "model": chosen, "train": train}, []
    )
    row = Schema(inputs={"image": Column(kind="image", shape=(224, 224, 3))})
    workload = Workload(
        specify(settings, Preprocessing(row=row, classes=tuple(map(str, range(1000)))))
    )
    if giga_flops:  # ViT-B/16 is known for 17.6 G multiply-adds
        assert sum(p.flops for p in workload.cost_model.matmuls) / 1e9 == pytest.approx(
            giga_flops, 0.01
        )
    found = search.estimate(settings, workload)
    assert found.candidate.bytes / GIB == pytest.approx(compiled_gib, rel=0.15)


@pytest.mark.full
def test_step_times_are_near_the_published_ones():
    held_out = [run for run in benchmark("step_times.py")["runs"] if not run["calibrates"]]
    assert len(held_out) >= 6 and all(abs(run["error"]) < 0.25 for run in held_out)


def test_a_hopeless_case_is_refused_with_no_compile(tmp_path):
    (config := tmp_path / "llama.yaml").write_text(yaml.safe_dump(LLAMA))
    hopeless = sets("model.size=llama3-70b", "accelerator=v5e-8", "data.length=2048")
    done = tpuflow("plan", config, *hopeless, "--json")
    plan = json.loads(done.stdout)
    assert (done.returncode, plan["fits"], plan["compiles"]) == (2, False, 0)
    assert (plan["chips"], plan["hosts"], plan["topology"]) == (8, 1, "2x4")
    assert plan["memory"]["optimizer"] == pytest.approx(8 * 70.55e9 / 8, rel=0.01)
    assert plan["missing_bytes"] == plan["bytes_per_chip"] - plan["chip_bytes"] > 100 * GIB
    assert plan["alternatives"][0]["changes"] == {"accelerator": "v5e-128"}
    assert not any(other["confirmed"] for other in plan["alternatives"])
    assert "are missing" in done.stderr and "Traceback" not in done.stderr


def test_each_alternative_fits_as_it_is_given(llama, no_libtpu):
    own = ("train.remat=none", "train.batch_size=8", "accelerator=v6e-8")
    descriptions = set()
    for changes in (own, ("accelerator=v5e-8",), ("accelerator=v5e-4", "data.length=2048")):
        settings, spec = llama(*changes)
        plan = make_plan(settings, spec)
        assert not plan.fits and plan.remat == settings.train.remat.replace("auto", "offload")
        for other in plan.alternatives:
            descriptions.add(other.description.split(",")[0].split(" v")[0])
            after = changed(settings, other.changes)
            length = (3, after.data.length)
            row = Schema(inputs={"text": Column(kind="tokens", shape=length, vocabulary=258)})
            again = search.estimate(
                after, Workload(specify(after, Preprocessing(row=row, classes=())))
            )
            assert again.fits and again.candidate.bytes == pytest.approx(
                other.bytes_per_chip, rel=1e-6
            )
    assert len(descriptions) == 5


def test_a_batch_too_small_for_any_larger_slice_is_raised(llama):
    settings, spec = llama("accelerator=v5e-1", "train.batch_size=1", "model.size=llama3-70b")
    found = alternatives(settings, Workload(spec, settings.train), "", None)
    [larger] = [it.changes for it in found if "smallest" in it.description]
    assert changed(settings, larger).train.batch_size > 1


def test_auto_keeps_the_batch_and_what_the_user_chose(llama, no_libtpu):
    settings, spec = llama()
    free = make_plan(settings, spec)
    assert free.fits and not free.confirmed and "libtpu is not installed" in free.method
    assert free.mesh == {"data": 1, "fsdp": 16, "tensor": 1} and free.remat == "offload"
    assert planned_settings(settings, free).train.global_batch == 128
    for key, value in {
        "remat": "full",
        "accumulation": 2,
        "mesh": {"data": 1, "fsdp": 8, "tensor": 2},
    }.items():
        own = make_plan(changed(settings, {f"train.{key}": value}), spec)
        assert getattr(own, key) == value != getattr(free, key)
        assert own.step_seconds > free.step_seconds


@pytest.mark.full
def test_offloading_trades_the_chips_memory_for_the_hosts_and_for_time(llama, no_libtpu):
    def planned(remat, *changes):
        own = f"train.remat={remat}", "train.accumulation=1", "train.mesh.tensor=1"
        settings, spec = llama(*own, *changes)
        return search.estimate(settings, Workload(spec))

    # Google's recipe for Llama 3.1 8B on v6e-16, which offloads.
    recipe = {remat: planned(remat, "train.batch_size=48") for remat in ("offload", "qkv", "full")}
    assert recipe["offload"].fits and not recipe["qkv"].fits
    assert recipe["qkv"].hours <= recipe["offload"].hours < recipe["full"].hours
    # Each token of each layer leaves 2 x (3 x 4,096 + 2 x 1,024) bytes: 7.5 GB a row.
    narrow = "train.batch_size=64", "accelerator=v5e-64"
    assert planned("offload", *narrow).candidate.memory["activations"] < 1e9
    crowded = planned("offload", "train.batch_size=320", "accelerator=v5e-64")  # a host of 48 GB
    assert not crowded.fits and crowded.candidate.memory["activations"] > 5 * 7.5e9
    slow = planned("offload", "train.batch_size=128", "accelerator=tpu7x-128")
    assert slow.candidate.speed.seconds > 2 * 7.5e9 / (16e9 / 2)
    assert make_plan(*llama("accelerator=v4-32")).remat != "offload"


def test_a_model_is_split_where_there_are_fewer_rows_than_devices(llama, no_libtpu):
    assert make_plan(*llama("train.batch_size=8")).mesh["tensor"] == 2
    with pytest.raises(InputError, match="100 does not divide over 16 devices"):
        llama("train.batch_size=100")


def test_costs_follow_the_prices_and_a_limit_refuses_the_run(llama, no_libtpu):
    plan = make_plan(*llama("train.steps=3600"))
    assert plan.hours == pytest.approx(plan.step_seconds)
    assert (plan.cost_usd, plan.spot_usd) == pytest.approx(
        (16 * 2.7 * plan.hours, 16 * 0.7 * plan.hours)
    )
    assert all(low < getattr(plan, key) < high for key, (low, high) in plan.ranges.items())
    limit = f"max_cost_usd={plan.cost_usd * 1.9}"
    assert make_plan(*llama("train.steps=3600", limit)).refusal.startswith("max_cost_usd: ")
    for cheaper in ("prices.v6e=2", "launch.capacity=spot"):
        assert not make_plan(*llama("train.steps=3600", limit, cheaper)).refusal
    with pytest.raises(InputError, match=r"prices.*v6x"):
        llama("prices.v6x=2")


def test_a_gpu_is_estimated_and_says_so(llama):
    plan = make_plan(*llama("accelerator=h100-8"))
    assert plan.fits and not plan.confirmed and "only for a TPU" in plan.method
    assert {"v5e", "v6e", "tpu7x", "h100"} <= {
        o.accelerator.split("-")[0].split("2x")[-1] for o in plan.comparison
    }


@pytest.mark.full
def test_auto_takes_the_cheapest_slice_that_is_offered_and_in_time(llama, no_libtpu):
    settings, spec = llama("accelerator=auto")
    workload, plans = Workload(spec), {}
    every = [
        found
        for chip in availability.choosable(settings)
        for found in slices.on_each_size(settings, workload, chip, "")
        if search.is_comfortable(found)
    ]
    for hours in (100, 1):
        plans[hours] = make_plan(changed(settings, {"deadline_hours": hours}), spec)
        in_time = [found for found in every if 1.9 * found.hours + 0.25 <= hours]
        best = min(
            in_time,
            key=lambda it: (1.9 * it.hours + 0.25) * prices.hourly(it.settings, "on-demand"),
        )
        assert plans[hours].accelerator == best.settings.accelerator
    assert plans[1].ranges["hours"][1] < 1 < plans[100].hours
    cheap_v5p = {"prices.v5p": 0.1, "vertex": {"project": "p", "region": "us-west4"}}
    assert make_plan(changed(settings, cheap_v5p), spec).accelerator.startswith("v5p")
    there = make_plan(changed(settings, cheap_v5p), spec, "vertex")
    assert there.accelerator.startswith("v5e")  # the one TPU of that region
    assert make_plan(changed(settings, {"accelerator": "v4-auto"}), spec).accelerator.startswith(
        "v4"
    )
    assert (
        "the fastest choice" in make_plan(changed(settings, {"deadline_hours": 0.01}), spec).refusal
    )


def test_a_poor_fit_is_named(photos, tmp_path, llama, no_libtpu):
    small = make_plan(*sketch_run(settings_for(photos, tmp_path, "accelerator=v6e-4")))
    assert "little matrix work" in small.advice[0] and "padding" in small.advice[1]
    assert not make_plan(*llama()).advice
    assert "places are padding" in make_plan(*llama(), filled=0.2).advice[0]
    crowded = make_plan(*llama("accelerator=v6e-256", "train.batch_size=256", "data.length=512"))
    assert crowded.bound == "interconnect"


def test_a_sketch_from_a_few_parts_gives_the_runs_model(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "SKETCHED_PARTS", 1)
    spec = sketch_run(settings_for(photos, tmp_path / "sketch"))[1]
    assert not (tmp_path / "sketch/datasets").exists()
    learnt = prepared_run(photos, tmp_path / "run")[1].preprocessing
    assert spec.preprocessing.model_copy(update={"shares": learnt.shares}) == learnt


def test_a_cpu_run_skips_the_plan_and_a_limit_needs_one(photos, tmp_path):
    run = prepared_run(photos, tmp_path)[0]
    assert planning.plan(run, prepare(run)) == run
    limited = prepared_run(photos, tmp_path, "accelerator=v5e-4", "max_cost_usd=5", run_id="two")[0]
    with pytest.raises(InputError, match="max_cost_usd: needs the plan step"):
        train(limited, prepare(limited))


@pytest.mark.compiler
def test_the_compiler_has_the_last_word_and_is_asked_once(llama):
    own = ("train.remat=full", "train.accumulation=1", "train.mesh.fsdp=16")
    first, second = make_plan(*llama(*own)), make_plan(*llama(*own, "train.steps=7"))
    assert first.confirmed and not first.fits and (first.compiles, second.compiles) == (1, 0)
    assert first.bytes_per_chip == second.bytes_per_chip == pytest.approx(35.1 * GIB, rel=0.1)
    assert first.alternatives[0].changes == {"train.accumulation": "auto"}
    assert "are missing" in text.refusal(first)


def test_a_refused_choice_gives_way_to_a_leaner_one(llama, monkeypatch):
    asked = []

    def hungrier(self, program, settings, workload):
        """A compiler that needs half as much again as the analytic estimate says."""
        needed = 1.5 * search.estimate(settings, workload).candidate.bytes
        if program == "train":
            asked.append(needed < 31.24 * GIB)
        return compiler.Answer(
            fits=needed < 31.24 * GIB, bytes=int(needed) if program == "train" else 1
        )

    monkeypatch.setattr(compiler.Compiler, "ask", hungrier)
    plan = make_plan(*llama())
    assert plan.fits and plan.confirmed and not asked[0] and 1 <= sum(asked) <= 2


def test_a_choice_that_was_refused_is_not_taken_when_the_compiler_then_fails(llama, monkeypatch):
    first = make_plan_with(monkeypatch, llama(), lambda *_: None)
    answers = iter([compiler.Answer(fits=False, bytes=33 * GIB)])
    plan = make_plan_with(monkeypatch, llama(), lambda *_: next(answers, None))
    assert plan.fits and not plan.confirmed and plan.bytes_per_chip < first.bytes_per_chip


def test_auto_goes_on_to_a_larger_slice_when_the_compiler_refuses_one(llama, monkeypatch):
    sketched = llama("accelerator=v6e-auto")
    first = make_plan_with(monkeypatch, sketched, lambda *_: None)

    def answer(program, settings):
        fits = settings.hardware.chips > first.chips
        return compiler.Answer(fits=fits, bytes=GIB if fits else 40 * GIB)

    plan = make_plan_with(monkeypatch, sketched, answer)
    assert plan.fits and plan.confirmed and plan.chips > first.chips


def test_a_fault_is_named_and_asked_about_again(llama, monkeypatch):
    def faulty(self, question):
        asked.append(question.program)
        is_faulty = question.program == "predict"
        return compiler.Answer(
            fits=not is_faulty,
            bytes=28 * GIB * (question.program == "train"),
            fault="No kernel" * is_faulty,
        )

    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1")
    monkeypatch.setattr(compiler.Compiler, "_compile", faulty)
    for _ in range(2):
        asked = []
        assert make_plan(*llama()).refusal.endswith("that would predict: No kernel")
    assert asked == ["predict"]


def test_a_run_that_has_begun_pays_for_the_steps_that_are_left(llama, no_libtpu):
    whole = make_plan(*llama("train.steps=1000"))
    limited = llama("train.steps=1000", f"max_cost_usd={whole.cost_usd}")
    assert make_plan(*limited, steps_done=400).refusal
    rest = make_plan(*limited, steps_done=900)
    assert not rest.refusal and rest.cost_usd == pytest.approx(whole.cost_usd / 10)
    assert not make_plan(*limited, steps_done=1000).refusal


def test_a_run_tries_what_the_cheap_model_only_doubts(llama, no_libtpu):
    own = ("train.remat=full", "train.accumulation=1", "train.mesh.fsdp=16")
    assert not make_plan(*llama(*own)).fits
    near = make_plan(*llama(*own), job_decides=True)
    assert not near.refusal and text.headline(near).startswith("It may not fit")
    assert make_plan(*llama(*own, "train.batch_size=160"), job_decides=True).refusal


def test_weights_too_large_for_a_later_step_need_no_compiler(llama, no_libtpu):
    plan = make_plan(
        *llama("predict.accelerator=v2-8", "model.size=llama3-70b", "accelerator=v5p-128")
    )
    assert "would predict does not fit v2-8" in plan.refusal


def test_auto_with_nothing_to_choose_says_why_at_once(llama):
    settings = llama("accelerator=v6e-auto", "vertex={project: p, region: us-west4}")[0]
    with pytest.raises(InputError, match=r"has no slice to choose.*us-west4"):
        checks.check_for_target(changed(settings, {"storage": "gs://b/s"}), "train", "vertex")
    with pytest.raises(InputError, match="one kind of chip"):
        llama("accelerator=auto", "launch.reservation=mine")


def test_a_model_is_reused_whatever_the_plan_chooses(photos, tmp_path, no_libtpu):
    run = prepared_run(photos, tmp_path)[0]
    prepared, planned = prepare(run), []
    for cheap in ("v5e", "v6e"):
        settings = changed(run.settings, {"accelerator": "auto", f"prices.{cheap}": 1e-4})
        planned.append(planning.plan(run.model_copy(update={"settings": settings}), prepared))
        assert planned[-1].settings.accelerator.startswith(cheap)
    assert model_reuse._name(planned[0], "") == model_reuse._name(planned[1], "")


def test_a_compiler_that_crashes_leaves_the_estimate(llama, monkeypatch):
    monkeypatch.setattr(compiler, "_MODULE", "no_such_module")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1")
    plan = make_plan(*llama())
    assert plan.fits and not plan.confirmed and "No module named no_such_module" in plan.method


@pytest.mark.compiler
def test_generation_is_compiled_too_and_train_is_handed_the_choice(llama):
    tiny = ("model.size=tiny", "data.length=128", "accelerator=v5e-1", "train.batch_size=4")
    settings, spec = llama(
        *tiny, "predict.source=prompts.jsonl", "predict.top_p=0.9", "predict.temperature=1"
    )
    plan = make_plan(settings, spec)
    assert plan.fits and plan.confirmed and plan.compiles == 3
    validate, evaluate, predict = plan.programs
    assert validate.bytes_per_chip - evaluate.bytes_per_chip == plan.memory["optimizer"]
    assert predict.fits and predict.bytes_per_chip > plan.memory["weights"] / 2
    train = planned_settings(settings, plan).train
    assert (train.remat, train.accumulation) == (plan.remat, plan.accumulation)


@pytest.mark.parametrize(
    ("target", "steps", "is_warned"),
    [("vertex", 10**6, True), ("vertex", 100, False), ("kubeflow", 10**6, False)],
)
def test_a_run_that_would_outlast_a_step_of_vertex_is_warned_of(
    llama, no_libtpu, target, steps, is_warned
):
    plan = make_plan(*llama(f"train.steps={steps}"), target)
    assert ("cancels a step after 168" in text.as_text(plan)) == is_warned

"""Every program of every family lowers for real chips, and computes and sends what it should."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from support import hlo, programs
from support.families import FAMILIES, family
from support.runs import changed, prepared_run, settings_for
from tpuflow.checkpoints.pretrained.staging import spec_of
from tpuflow.data.prediction_rows import generates, row_to_predict
from tpuflow.parallel import sharding
from tpuflow.preflight.sketching import sketch_run

# With so many rows, any activation is far larger than all the weights of these small models.
LARGE_BATCH = ("accelerator=v5e-8", "train.batch_size=4096", "train.remat=full")
SLICES = ("v4-64", "v5e-256", "v5p-128", "v6e-16", "tpu7x-64")
VARIANTS = ("remat=full", "precision=float32", "remat=offload", "remat=none", "accumulation=2")
TRANSFORMERS = ("decoder", "bert", "t5", "vit")
# On one of eight devices: millions of FLOPs and kilobytes of collectives. The programs are train,
# evaluate and predict, and for some the one for a predict.source, unless it generates.
# Where test_theory.py has formulas for the first two, they are left out.
WITH_FORMULAS = ("decoder", "bert masked", "t5", "dlrm", "gnn")
BUDGETS = {
    "mlp": [(552, 160), (138, 49.3), (554, 49.2)],
    "cnn": [(130, 22.3), (35.2, 6.49), (35.2, 6.4)],
    "resnet": [(1712, 77.8), (410, 18.5), (410, 18.4)],
    "vit": [(502, 40.2), (132, 12.4), (132, 12.3)],
    "decoder": [(638, 88.1)],
    "bert classify": [(406, 272), (102, 129), (102, 129)],
    "bert masked": [(261, 38.9), (201, 0)],
    "bert contacts": [(1670, 83.2), (515, 28.7), (515, 28.7)],
    "t5": [(571, 106)],
    "dlrm": [(0.999, 98.3), (1.57, 3146)],
    "gnn": [(468, 30.5)],
    "decoder, train.mesh.tensor=2": [(2114, 25966), (638, 17657), (638, 17657)],
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    @functools.cache
    def of(name):
        source, changes = family(name, folder := tmp_path_factory.mktemp("family"))
        changes += (*LARGE_BATCH, "predict.max_new_tokens=8")
        run, dataset = prepared_run(source, folder / "storage", *changes)
        return run, spec_of(run, dataset.preprocessing)

    return of


def programs_of(run, spec, *changes):
    for program in ("train", "evaluate", "predict"):
        yield program, changed(run, *changes).settings, spec
    row = row_to_predict(predict := run.settings.predict, spec)
    if row != spec.preprocessing.row and not generates(predict, spec, row):
        yield "predict", changed(run, *changes, "predict.source=rows").settings, spec


def cost(counts):
    return counts["flops"] / 1e6, sum(counts[kind] for kind in hlo.COLLECTIVES) / 1e3


def on_every_chip():
    """Each family takes each variant on another chip."""
    for first, name in enumerate(FAMILIES):
        for turn, variant in enumerate(VARIANTS):
            marks = [pytest.mark.full] * (turn > 0)
            yield pytest.param(name, SLICES[(first + turn) % len(SLICES)], variant, marks=marks)


@pytest.mark.parametrize(("name", "accelerator", "variant"), list(on_every_chip()))
def test_its_programs_lower_for_a_real_slice(name, accelerator, variant, prepared):
    changes = f"accelerator={accelerator}", f"train.{variant}"
    for program, settings, spec in programs_of(*prepared(name), *changes):
        traced, lowered = programs.staged(program, settings, spec)
        text = lowered.as_text()
        assert f"mhlo.num_partitions = {settings.hardware.devices} " in text
        assert ("tpu_custom_call" in text) == name.startswith(("decoder", "bert"))  # splash
        offloads = (program, variant) == ("train", "remat=offload")
        assert ("pinned_host" in text) == (offloads and name.startswith(TRANSFORMERS))
        if variant != "precision=float32":
            assert "bf16" in text or (name == "dlrm" and program != "train")
        else:
            assert "bf16" not in text and precisions(traced) == {(jax.lax.Precision.HIGHEST,) * 2}


def precisions(traced):
    """Of every matmul and convolution, those within kernels too."""
    kinds = "dot_general", "conv_general_dilated"
    found = programs.equations(traced.jaxpr)
    return {it.params["precision"] for it in found if it.primitive.name in kinds}


@pytest.mark.full
@pytest.mark.parametrize(
    ("accelerator", "length", "kernels"),
    [
        ("v3-128", 8200, 0),
        ("v4-128", 1100, 3),
        ("v5e-64", 8200, 2),
        ("v5p-128", 32_768, 3),
        ("v6e-64", 131_072, 3),
        ("tpu7x-64", 8192, 2),
    ],
)
def test_long_rows_of_a_large_decoder_lower(tmp_path, accelerator, length, kernels):
    changes = ("model={name: decoder, size: llama3-8b}", f"accelerator={accelerator}")
    changes += (f"data.length={length}", "train.batch_size=128", "train.remat=attention")
    lowered = programs.lowered("train", *sketch_run(settings_for("synthetic", tmp_path, *changes)))
    assert lowered.as_text().count("@tpu_custom_call") == kernels


@pytest.mark.full
@pytest.mark.parametrize("case", [*FAMILIES, "decoder, train.mesh.tensor=2"])
def test_its_programs_keep_to_their_budgets(case, prepared):
    name, *changes = case.split(", ")
    left = list(programs_of(*prepared(name), *changes))[2 * (case in WITH_FORMULAS) :]
    found = [cost(programs.counted(*each)) for each in left]
    for (flops, sent), budget in zip(found, BUDGETS[case], strict=True):
        assert flops == pytest.approx(budget[0], rel=0.02) and sent <= 1.05 * budget[1], found


@pytest.mark.full
@pytest.mark.parametrize(("base", "bytes_each"), [("bfloat16", 2), ("int4", 0.625)])
def test_lora_passes_twice_over_each_weight_and_gathers_it_as_it_is_held(
    tmp_path, base, bytes_each
):
    changes = ("model={name: decoder, size: llama3-8b}", f"model.lora={{rank: 16, base: {base}}}")
    changes += ("accelerator=v6e-8", "data.length=2048", "train.batch_size=8", "train.remat=none")
    program = "train", *sketch_run(settings_for("synthetic", tmp_path, *changes))
    assert "tpu_custom_call" in programs.lowered(*program).as_text()
    counts, layers, table = programs.counted(*program), 6.98e9, 0.525e9
    print(counts)
    assert counts["flops"] == pytest.approx(2 * 2 * (layers + table) * 2048, rel=0.015)
    assert 1e3 * cost(counts)[1] < 1.1 * (2 * bytes_each * layers + 2 * table)


@pytest.mark.full
def test_a_stray_gather_breaks_the_budget(prepared, monkeypatch):
    run, spec = prepared("decoder")
    monkeypatch.setattr(sharding, "activation_sharding", lambda mesh, *_: sharding.replicated(mesh))
    assert cost(programs.counted("evaluate", run.settings, spec))[1] > 5 * BUDGETS["decoder"][0][1]


def test_the_counts_are_those_of_a_program_worked_out_by_hand():
    mesh = sharding.make_mesh({"fsdp": 8}, jax.devices())
    rows = NamedSharding(mesh, PartitionSpec("fsdp"))
    weights = NamedSharding(mesh, PartitionSpec(None, "fsdp"))

    def layer(x, weight):
        return jax.lax.with_sharding_constraint(x @ weight, rows), None

    traced = jax.jit(lambda x, stacked: jax.lax.scan(layer, x, stacked)[0]).trace(
        jax.ShapeDtypeStruct((8 * 512, 16), jnp.bfloat16, sharding=rows),
        jax.ShapeDtypeStruct((5, 16, 16), jnp.bfloat16, sharding=weights),
    )
    expected = {"flops": 5 * 2 * 512 * 16 * 16, "all-gather": 5 * 16 * 16 * 2}
    assert programs.partitioned(traced) == expected

"""What generating with 8B and 70B moves between chips, and what it holds on them."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest

from support import hlo, programs
from support.command import result_of, write_config
from support.language import DECODER, sums, write_jsonl
from support.runs import mesh_of, settings_for, train
from tpuflow.checkpoints import loading
from tpuflow.checkpoints.catalogue import checkpoints
from tpuflow.engine.network import Network
from tpuflow.inference import layout
from tpuflow.inference.generation.generator import runner_for
from tpuflow.inference.generation.sampling import Rules, sample
from tpuflow.inference.prompting import Prompted
from tpuflow.planner.predicting import Rows, plan_prediction
from tpuflow.preflight.sketching import sketch_prediction

pytestmark = pytest.mark.full
ROWS, LENGTH, GIB = 8, 4096, 2**30
# Layers, width, and the bytes of the weights in bfloat16.
SIZES = {"8b": (32, 4096, 2 * 8_030_261_248), "70b": (80, 8192, 2 * 70_553_706_496)}


def sketched(folder, size, *changes):
    changes += (f"model={{name: decoder, size: llama3-{size}}}", "predict.source=absent.jsonl")
    return sketch_prediction(settings_for("", folder, *changes))[:3]


def on_a_device(arrays):
    shapes = jax.tree.leaves(arrays)
    return sum(math.prod(it.sharding.shard_shape(it.shape)) * it.dtype.itemsize for it in shapes)


def sent(counts):
    return sum(counts[kind] for kind in hlo.COLLECTIVES)


@functools.cache
def of_sampling(mesh):
    """With all the options that need the whole vocabulary."""
    placed = jax.NamedSharding(mesh, jax.P(None, "tensor"))
    logits = jax.ShapeDtypeStruct((ROWS, 128_256), jnp.float32, sharding=placed)
    rows = {name: jnp.ones(ROWS) for name in ("temperature", "top_p", "top_k")}
    rows |= {"key": jnp.ones((ROWS, 2), jnp.uint32), "step": jnp.ones(ROWS, jnp.int32)}
    picking = jax.jit(lambda *given: sample(*given, Rules((), 128_256), 8))
    return programs.partitioned(picking.trace(logits, rows))


@pytest.mark.parametrize(
    ("size", "accelerator", "mesh", "tensor"),
    [
        ("70b", "v6e-8", "auto", 8),
        ("8b", "v6e-8", "{tensor: 8}", 8),
        ("8b", "v6e-8", "auto", 2),
        ("8b", "v6e-1", "auto", 1),
    ],
)
def test_a_token_moves_no_weight_and_no_cache_and_all_fits(
    tmp_path, size, accelerator, mesh, tensor
):
    settings, spec, row = sketched(
        tmp_path, size, f"accelerator={accelerator}", f"predict.mesh={mesh}"
    )
    plan = plan_prediction(settings, spec, row, Rows(ROWS, LENGTH - 128, LENGTH - 128))
    assert plan.fits and (plan.mesh["fsdp"], plan.mesh["tensor"]) == (1, tensor)
    assert plan.loading_bytes < 31.24 * GIB

    replica = layout.replicas(layout.arranged(mesh_of(settings), plan.mesh))[0]
    network = Network(spec, replica, "bfloat16")
    runner = runner_for(settings, network, 1)
    runner.room = plan.chip_bytes - plan.memory["weights"]  # for these devices are the CPU's
    decode = runner.traced(ROWS, LENGTH, 128)["decode"]
    layers, width, weights = SIZES[size]
    cache = decode.out_info[1]
    assert math.prod(cache.keys.shape[2:4]) > ROWS * LENGTH and cache.keys.shape[1] == 8
    assert on_a_device(network.shapes_to_predict()) == pytest.approx(weights / tensor, rel=1e-3)
    held = on_a_device([network.shapes_to_predict(), cache])
    assert held < 31.24 * GIB
    if tensor == 1:
        return

    counts = programs.partitioned(decode)
    # The stream is summed twice in each layer, and once for the embedding.
    assert sent(counts) == counts["all-reduce"] == (2 * layers + 1) * ROWS * width * 2
    assert sent(counts) + sent(of_sampling(replica)) < 64 * 2**20


@pytest.mark.parametrize("accelerator", ["v4-64", "v5e-16", "v5p-8", "v6e-8", "tpu7x-8"])
@pytest.mark.parametrize("model", ["{name: decoder, size: llama3-70b}", "{name: t5, size: large}"])
def test_generation_lowers_for_a_real_slice(tmp_path, model, accelerator):
    is_exact = accelerator == "v4-64"
    changes = (f"model={model}", f"accelerator={accelerator}", "predict.source=absent.jsonl")
    changes += ("train.precision=float32",) * is_exact + ("predict.mesh.tensor=4",) * (
        "t5" in model
    )
    settings, spec, row, _ = sketch_prediction(settings_for("", tmp_path, *changes))
    whole = programs.abstract_mesh(settings.hardware.chip.name, settings.mesh_shape)
    mesh = layout.mesh_to_predict(settings, spec, row, whole)
    prompted = Prompted(settings, Network(spec, mesh, settings.compute_dtype), row, "")
    with jax.sharding.use_abstract_mesh(replica := layout.replicas(mesh)[0]):
        for traced in prompted.programs().values():
            text = traced.lower(lowering_platforms=("tpu",)).as_text()
            assert f"mhlo.num_partitions = {replica.size} " in text and replica.shape["fsdp"] == 1
            assert ("bf16" in text, "precision = [DEFAULT" in text) == (not is_exact,) * 2


def test_t5_decodes_with_its_weights_and_its_cache_where_they_lie(tmp_path):
    changes = ("model={name: t5, size: large}", "accelerator=v6e-4", "predict.source=absent.jsonl")
    settings, spec, _, _ = sketch_prediction(settings_for("", tmp_path, *changes))
    mesh = layout.arranged(mesh_of(settings), {"data": 1, "fsdp": 1, "tensor": 4})
    decode = runner_for(settings, Network(spec, mesh, "bfloat16"), 1).traced(ROWS, 640, 128)[
        "decode"
    ]
    assert sent(programs.partitioned(decode)) < 1.1 * 3 * 24 * ROWS * 1024 * 2


def test_a_plan_refuses_a_model_that_does_not_fit_and_a_cost_above_the_limit(tmp_path):
    rows = Rows(10**6, 500, 900)

    def planned(*changes):
        return plan_prediction(*sketched(tmp_path, *changes), rows)

    assert "Choose a larger one" in planned("8b", "accelerator=v5e-1").refusal
    assert planned("8b", "accelerator=v5e-1", "predict.quantize=int8").fits
    plan = planned("70b", "accelerator=v6e-64", "max_cost_usd=5")
    assert plan.mesh == {"data": 8, "fsdp": 1, "tensor": 8}
    assert plan.refusal.startswith("max_cost_usd") and plan.new_tokens == 128 * 10**6


def test_the_command_plans_for_the_rows_of_the_source(tmp_path):
    (source := tmp_path / "in.jsonl").write_text('{"text": "Once upon a time"}\n' * 300)
    changes = ("model={name: decoder, size: llama3-70b}", "accelerator=v6e-8", "predict.samples=2")
    config = write_config(
        tmp_path, "", *changes, "predict.temperature=1", f"predict.source={source}"
    )
    plan = result_of("plan", config, "--pipeline", "predict")
    assert (plan["rows"], plan["new_tokens"], plan["mesh"]["tensor"]) == (300, 600 * 128, 8)
    assert plan["cost_usd"] == pytest.approx(plan["hours"] * 8 * 2.7) and plan["hours"] > 0


def test_loading_holds_one_wide_weight_at_a_time(tmp_path, monkeypatch):
    run, _ = train(write_jsonl(tmp_path / "a.jsonl", sums(90)), tmp_path, *DECODER, "train.steps=1")
    model, mesh = checkpoints(run)[-1].model(run), mesh_of(run.settings)
    exact = jax.device_get(loading.load_model(model, mesh, "float32")[1])
    before, wide, to_predict = set(map(id, kept := jax.live_arrays())), [], Network.to_predict

    def counting(network, name, weight):
        new = (it for it in jax.live_arrays() if id(it) not in before and it.size > 1000)
        wide.append(len({it.unsafe_buffer_pointer() for it in new if it.dtype == jnp.float32}))
        return to_predict(network, name, weight)

    monkeypatch.setattr(loading, "LOT_BYTES", 4000)
    monkeypatch.setattr(Network, "to_predict", counting)
    weights = loading.load_model(model, mesh, "bfloat16")[1]
    assert max(wide) == 1 and kept is not None
    for name, weight in exact.items():
        assert (weights[name] == weight.astype("float32" if "norm" in name else "bfloat16")).all()

"""What only a real TPU or GPU can show. On a CPU this is a rehearsal, which shows none of it."""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from support.accelerator import VARIABLE, under_test
from support.command import logged_losses
from support.kernels import by_hand, packed_rows, with_gradients
from support.language import generator_for, logits_of, network_for
from support.runs import mesh_of, settings_for, stop_at, train
from tpuflow.config.settings import PredictSettings
from tpuflow.engine.network import Network, on_one_cpu, shardings_of
from tpuflow.inference.generation.sequences import Request
from tpuflow.parallel import attention, compiler_options, int8, sharding
from tpuflow.parallel.tuning import TUNING
from tpuflow.planner import search
from tpuflow.planner.estimate import estimate_of
from tpuflow.planner.workload import Workload
from tpuflow.preflight.sketching import sketch_run
from tpuflow.runs.metrics_log import read_metrics
from tpuflow.training.gradients import mean_gradients
from tpuflow.training.train_step import initial_state

pytestmark = pytest.mark.accelerator
# Of the error's norm against the result's. One pass in bfloat16 would miss float32's tenfold.
TOLERANCE = {"float32": 2e-4, "bfloat16": 3e-2}
REHEARSAL_SLACK = 30  # a shared CPU keeps to no plan


@pytest.fixture(scope="module")
def chips(pytestconfig):
    assert pytestconfig.option.markexpr == "accelerator", "Run this tier alone: -m accelerator"
    found = under_test()
    assert jax.default_backend() == found.platform, (
        f"JAX sees no {found.name}. Is {VARIABLE} right?"
    )
    assert jax.device_count() >= found.devices
    return found


@pytest.fixture
def small(chips):
    """The changes for a decoder whose loss is fused, with a row on each device."""
    options = "{width: 128, depth: 2, heads: 2, kv_heads: 1, hidden: 256, vocabulary: 4224}"
    return (
        f"accelerator={chips.name}",
        f"model={{name: decoder, options: {options}}}",
        "data.length=600",
        f"train.batch_size={chips.devices}",
    )


@pytest.fixture
def sketched(small, tmp_path):
    return sketch_run(settings_for("synthetic", tmp_path, *small))


def on_one_chip(spec, dtype):
    mesh = sharding.make_mesh({"data": 1, "fsdp": 1, "tensor": 1}, jax.devices()[:1])
    return Network(spec, mesh, dtype)


def error(found, expected):
    return np.linalg.norm(np.asarray(found, "f8") - expected) / np.linalg.norm(expected)


def test_the_compiler_takes_every_tuned_option(sketched):
    mesh = mesh_of(sketched[0])
    compiler_options.options_for(mesh, offloading=True)
    assert not compiler_options.refusals


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("length", "window", "causal"), [(8200, None, True), (1100, 300, True), (520, None, False)]
)
def test_attention_and_its_gradients_are_right(chips, sketched, dtype, length, window, causal):
    network, rehearses = on_one_chip(sketched[1], dtype), chips.platform == "cpu"
    attend = network.runtime.attend
    if rehearses:
        length, attend = length // 4, functools.partial(attention.splash, tuning=TUNING["v6e"])
    arrays, segments = packed_rows(1, length, heads=2, kv_heads=1, size=128)
    given = [jnp.asarray(array, dtype) for array in arrays], segments, window, causal
    with pltpu.force_tpu_interpret_mode(rehearses or None):
        found = with_gradients(attend, *given, jit=network.jit)
    assert max(map(error, found, by_hand(*given))) < TOLERANCE[dtype]


def test_matmuls_have_the_precision_of_their_type(sketched):
    x, weight = np.random.default_rng(0).normal(size=(2, 512, 512)).astype("f4")
    network, expected = on_one_chip(sketched[1], "float32"), x.astype("f8") @ weight.T
    assert error(network.jit(network.runtime.matmul)(x[None], weight)[0], expected) < 1e-5
    assert 1e-3 < error(network.jit(int8.in_training)(x[None], weight)[0], expected) < 2e-2


@pytest.mark.parametrize(
    ("dtype", "remat"), [("float32", "full"), ("bfloat16", "none"), ("bfloat16", "offload")]
)
def test_a_decoder_has_the_gradients_that_one_cpu_finds(sketched, dtype, remat):
    (settings, spec), draw = sketched, np.random.default_rng(0)
    reference, rows = on_one_cpu(spec), settings.train.global_batch
    weights = jax.device_get(initial_state(reference, 0)["weights"])
    planes = draw.integers(1, 256, (rows, 3, 600), "i4")
    planes[:, 2] = 1 + (np.arange(600) > 250)  # two documents

    def gradients_on(network):
        batch = {"input.text": planes, "mask": np.ones(rows, "f4")}
        placed = shardings_of(network.shapes), sharding.batch_sharding(network.mesh)
        step = network.jit(lambda *given: mean_gradients(network, *given, jax.random.key(0), 1))
        means, gradients, _ = step(*jax.device_put((weights, batch), placed))
        return jax.device_get(means | gradients.dense)

    found = gradients_on(Network(spec, mesh_of(settings), dtype, remat))
    errors = jax.tree.map(error, found, gradients_on(reference))
    assert max(errors.values()) < TOLERANCE[dtype], errors


def test_generation_gives_the_tokens_that_one_cpu_finds_with_no_cache(chips):
    reference, draw = network_for()[0], np.random.default_rng(0)
    weights = jax.tree.map(lambda it: 4 * np.asarray(it), initial_state(reference, 0)["weights"])
    changes = (
        f"accelerator={chips.name}",
        f"train.mesh.data={chips.devices // (ways := min(2, chips.devices))}",
    )
    generator, placed = generator_for(weights, *changes, f"train.mesh.tensor={ways}")
    text, options = draw.integers(0, 256, 1100).tolist(), PredictSettings(max_new_tokens=40)
    asked = [Request(text[:length], np.zeros(2, "u4"), options) for length in range(1, 1100, 29)]
    [found] = generator.generate(placed, [asked], lambda _: None)
    tokens = np.array([(it.request.prompt + it.new + [0] * 1152)[:1152] for [it] in found])
    logits = logits_of(
        on_one_cpu(reference.spec), jax.device_put(weights, jax.devices("cpu")[0]), tokens
    )
    for [it], row in zip(found, logits[..., :258], strict=True):
        assert it.new == row[len(it.request.prompt) - 1 : it.length - 1].argmax(-1).tolist()


def test_a_stopped_run_resumes_to_the_same_weights(small, tmp_path):
    _, unbroken = train("synthetic", tmp_path, *small, run_id="unbroken")
    stop_at(5, "synthetic", tmp_path, *small)
    _, resumed = train("synthetic", tmp_path, *small)
    assert 5 <= resumed.resumed_from_step < unbroken.steps
    assert resumed.weights_sha256 == unbroken.weights_sha256
    assert logged_losses(tmp_path, "one") == logged_losses(tmp_path, "unbroken")


def test_a_step_takes_as_long_as_the_plan_says(chips, small, tmp_path, capsys):
    large = "model={name: decoder, options: {width: 2048, depth: 6, heads: 16, vocabulary: 32000}}"
    large = large, "data.length=2048", f"train.batch_size={4 * chips.devices}"
    rehearses = chips.platform == "cpu"
    changes = (*small, *(() if rehearses else large), "train.remat=full", "train.accumulation=1")
    changes += ("train.mesh.tensor=1", "train.steps=40", "train.log_every=5")
    changes += ("checkpoint.every_steps=40",)
    settings, spec = sketch_run(settings_for("synthetic", tmp_path, *changes))
    plan = estimate_of(search.estimate(settings, Workload(spec, settings.train)))
    run, _ = train("synthetic", tmp_path, *changes)
    seconds = statistics.median(it["step_seconds"] for it in read_metrics(run) if it["step"] > 10)
    with capsys.disabled():
        print(f"\nA step on {chips.name} took {seconds:.3g} s. The plan: {plan.step_seconds:.3g} s")
    (least, most), slack = plan.ranges["step_seconds"], REHEARSAL_SLACK if rehearses else 1
    assert least / slack < seconds < most * slack

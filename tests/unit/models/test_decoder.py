import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from support.command import logged_losses
from support.language import DECODER, logits_of, network_for, sums, write_jsonl
from support.runs import train
from tpuflow.engine.network import weight_shapes
from tpuflow.models.layers.logits import Logits
from tpuflow.models.runtime import KEPT, Runtime
from tpuflow.parallel.kernels import KERNELS, Kernels
from tpuflow.parallel.sharding import make_mesh
from tpuflow.training import fitting, train_step
from tpuflow.training.gradients import mean_gradients
from tpuflow.training.train_step import traced_step

MESHES = [sizes for sizes in itertools.product((1, 2, 4, 8), repeat=3) if math.prod(sizes) == 8]


@pytest.fixture
def draw():
    return np.random.default_rng(0)


def temporary_bytes(*changes, remat="none"):
    step = train_step.compile_step(*network_for(*changes, remat=remat))
    return step.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("size", "count"),
    [("llama3-1b", 1_235_814_400), ("llama3-8b", 8_030_261_248), ("llama3-70b", 70_553_706_496)],
)
def test_the_named_sizes_have_the_published_parameter_counts(size, count):
    network, _ = network_for("model.options=", f"model.size={size}")
    assert sum(map(math.prod, weight_shapes(network.spec).values())) == count


def test_flops_are_maxtexts_for_llama_8b():
    spec = network_for("model.options=", "model.size=llama3-8b", "data.length=8192")[0].spec
    flops = spec.make_config().flops_per_token(spec.make_task().signature)
    assert 2 * 8192 * flops == pytest.approx(843.3e12, rel=1e-3)


def test_a_packed_document_is_read_as_if_it_were_alone(draw):
    network, _ = network_for()
    weights = jax.tree.map(lambda w: 8 * w, train_step.initial_state(network, 0)["weights"])
    tokens = draw.integers(0, 258, (1, 32))
    packed = logits_of(network, weights, tokens, np.repeat([[1, 2, 0]], [9, 20, 3], 1))
    alone = logits_of(network, weights, tokens[:, 9:29])
    np.testing.assert_allclose(packed[:, 9:29], alone, atol=1e-4, rtol=1e-4)
    assert np.abs(logits_of(network, weights, tokens)[:, 9:29] - alone).max() > 0.1


@pytest.mark.parametrize(
    ("vocabulary", "whole"), [(300, False), (16_384, False), (10_001, False), (10_001, True)]
)
def test_scoring_in_pieces_is_cross_entropy_in_value_and_gradient(vocabulary, whole, draw):
    hidden, table = draw.normal(size=(2, 5, 16)), draw.normal(size=(vocabulary, 16))
    targets = draw.integers(0, vocabulary, (2, 5))
    targets[0, :2] = vocabulary - 1, (hidden[0, 1] @ table.T).argmax()

    def ours(hidden, table):
        scores, first = Logits(
            hidden, table, Runtime(kernels=KERNELS["one cpu" if whole else "cpu"])
        ).score(targets)
        return -scores.sum(), first

    def plain(hidden, table):
        losses = optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, targets)
        return losses.sum(), (hidden @ table.T).argmax(-1) == targets

    found, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1), has_aux=True))(hidden, table) for f in (ours, plain)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), found, expected)


def test_a_step_never_holds_the_logits():
    logits = 16 * 128 * 131_072 * 4
    assert temporary_bytes("model.options.vocabulary=131072", "data.length=128") < logits / 4


@pytest.mark.full
def test_the_fused_loss_has_the_gradient_of_optaxs_cross_entropy(draw):
    runtime = Runtime(make_mesh({"data": 2, "fsdp": 2, "tensor": 1}, jax.devices()[:4]))
    rows, length, vocabulary = 4, 1031, 4100  # two chunks, with padding
    given = [
        draw.normal(size=s).astype("f4") for s in ((rows, length, 8), (vocabulary, 8), vocabulary)
    ]
    weights = draw.choice(np.float32([0, 0.5, 2]), (rows, length))
    targets = np.where(weights > 0, draw.integers(0, vocabulary, weights.shape), -1)

    def ours(hidden, table, bias):
        return Logits(hidden, table, runtime, bias).losses(targets, weights)

    def theirs(hidden, table, bias):
        each = optax.softmax_cross_entropy_with_integer_labels
        return each(hidden @ table.T + bias, targets.clip(0)) * (weights > 0)

    def with_gradients(losses):
        def mean(*given):
            return ((each := losses(*given)) * weights).sum() / 100, each

        return jax.jit(jax.grad(mean, (0, 1, 2), has_aux=True))

    assert "shard_map" in str(with_gradients(ours).trace(*given).jaxpr)
    found, expected = (with_gradients(losses)(*given) for losses in (ours, theirs))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), found, expected)


@pytest.fixture(scope="module")
def losses_with(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("meshes"), map(str, itertools.count())
    source = write_jsonl(folder / "sums.jsonl", sums(400))
    shared = ("train.steps=20", "train.batch_size=32", "train.learning_rate=3e-3")
    shared += ("checkpoint.every_steps=99", "data.validation_share=0")

    @functools.cache
    def losses(*changes):
        wide = "model.options.vocabulary=4200"  # so that the loss takes it in pieces
        run, _ = train(source, folder, *DECODER, wide, *shared, *changes, run_id=next(names))
        return logged_losses(folder, run.run_id)

    assert losses()[20] < losses()[1] - 1
    return losses


@pytest.mark.full
@pytest.mark.parametrize(
    "sizes",
    [pytest.param(s, marks=[pytest.mark.long] * (4 in s or s[0] == 8)) for s in MESHES],
    ids=str,
)
def test_every_mesh_of_8_devices_gives_the_losses_of_one(losses_with, sizes):
    mesh = "train.mesh={{data: {}, fsdp: {}, tensor: {}}}".format(*sizes)
    assert losses_with("accelerator=cpu-8", mesh) == pytest.approx(losses_with(), abs=1e-4)


@pytest.mark.full
def test_gradients_that_are_scattered_by_hand_give_the_same_losses(losses_with, monkeypatch):
    monkeypatch.setitem(KERNELS, "cpu", Kernels(scatters=True))
    network, settings = network_for("accelerator=cpu-8", "train.mesh.data=2")
    assert "reduce_scatter" in traced_step(network, settings).lower().as_text()
    found = losses_with("accelerator=cpu-8", "train.mesh.data=2", "train.remat=full")
    assert found == pytest.approx(losses_with(), abs=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        "train.accumulation=4 accelerator=cpu-8 train.mesh.data=2 train.mesh.tensor=2",
        pytest.param("train.accumulation=32", marks=pytest.mark.long),
    ],
)
@pytest.mark.full
def test_accumulation_gives_the_losses_of_the_whole_batch(losses_with, changes):
    assert losses_with(*changes.split()) == pytest.approx(losses_with(), abs=1e-4)


@pytest.mark.full
@pytest.mark.long
def test_each_remat_policy_keeps_more_and_changes_no_gradient(draw):
    deep, gradients = ("model.options.depth=12", "data.length=64"), []
    policies = [*KEPT, "none"]
    needs = [temporary_bytes(*deep, remat=remat) for remat in policies]
    assert needs == sorted(set(needs)) and needs[0] < needs[-1] / 3
    batch = {"input.text": draw.integers(1, 3, (16, 3, 32)), "mask": jnp.ones(16)}
    for remat in ("offload", *policies):
        network, _ = network_for(remat=remat)
        weights = train_step.initial_state(network, 0)["weights"]
        compute = functools.partial(mean_gradients, network, key=jax.random.key(0), microbatches=1)
        gradients.append(jax.jit(compute)(weights, batch)[1])
    for found in gradients[:-1]:
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), found, gradients[-1])


@pytest.mark.full
@pytest.mark.long
def test_a_batch_that_does_not_fit_is_done_in_parts(losses_with, monkeypatch, capsys):
    monkeypatch.setattr(fitting, "device_room", lambda *_: 20e6)
    assert losses_with("train.seed=0") == pytest.approx(losses_with(), abs=1e-4)
    assert "To fit in memory, each batch is" in capsys.readouterr().err


def test_stacked_norms_and_biases_do_not_decay():
    network, _ = network_for("model.options.qkv_bias=true")
    assert {name for name in network.shapes if "norm" in name or "bias" in name} == set(
        network.shapes
    ) - network.matrices

"""LoRA's frozen base: how it is held, stored once, checked and cleaned."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from support.language import DECODER, logits_of, network_for, sums, write_jsonl
from support.runs import mesh_of, stop_at, train
from tpuflow.checkpoints import catalogue
from tpuflow.checkpoints.export import export_best
from tpuflow.checkpoints.hub_export import write_hub_model
from tpuflow.checkpoints.loading import load_model
from tpuflow.core.errors import TpuflowError
from tpuflow.models.layers import logits
from tpuflow.models.layers.logits import Logits
from tpuflow.models.runtime import Runtime
from tpuflow.parallel.quantized_weights import dequantized, quantized
from tpuflow.runs import claims, cleaning
from tpuflow.runs.artifacts import Run
from tpuflow.runs.registry import Registry, open_model

TOKENS = np.arange(256).reshape(8, 32)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    source = write_jsonl(folder / "sums.jsonl", sums(200))
    run, _ = train(source, folder / "storage", *DECODER, "train.steps=4", "data.validation_share=0")
    model = catalogue.best_checkpoint(run).model(run)
    write_hub_model(model, run.layout.tokenizer("bytes"), str(folder / "hf"), "float32")
    return source, folder / "hf"


def tuning(published, storage, *changes):
    source, origin = published
    own = ("model.name=", f"model.init_from={origin}", "data.length=32", "data.validation_share=0")
    lora = "model.lora={rank: 2, base: int4, dropout: 0.1, targets: [q_proj, down]}"
    return source, storage, *own, lora, "train.steps=6", "train.learning_rate=0.03", *changes


@pytest.mark.full
def test_the_base_is_stored_once_and_mended_and_a_model_stands_alone(published, tmp_path):
    arguments = tuning(published, tmp_path)
    stop_at(3, *arguments)
    [base] = (tmp_path / "bases").iterdir()
    largest = max((it for it in base.rglob("*") if it.is_file()), key=lambda it: it.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-1])
    run, resumed = train(*arguments)
    other, unbroken = train(*arguments, run_id="two")
    assert (resumed.resumed_from_step, resumed.weights_sha256) == (3, unbroken.weights_sha256)
    assert len(list(tmp_path.glob("bases/*/arrays*"))) == 1
    last = catalogue.checkpoints(run)[-1]
    assert set(last.checksums["weights"]) == {
        f"layers.{name}_lora_{side}" for name in ("query", "down") for side in "ab"
    }
    network, weights = load_model(last.model(run), mesh_of(run.settings), "float32")
    assert (weights["layers.up"].dtype, weights["embed"].dtype) == ("uint8", "bfloat16")
    expected = logits_of(network, weights, TOKENS)
    moved = shutil.copytree(export_best(run).uri, tmp_path / "moved")

    assert not any(it.kind == "base" for it in cleaning.survey(Registry.of(run.settings), 1).unused)
    for each in (run, other):
        claims.finish(each)
    for unused in cleaning.survey(Registry.of(run.settings), 0).unused:
        unused.folder.remove()
    assert not base.exists()
    for uri in (moved, *tmp_path.glob("models/*/one-*")):
        found = load_model(open_model(str(uri)), mesh_of(run.settings), "float32")
        np.testing.assert_array_equal(logits_of(*found, TOKENS), expected)


@pytest.mark.full
def test_a_run_needs_either_its_stored_base_or_the_same_origin(published, tmp_path):
    import safetensors.numpy

    origin = shutil.copytree(published[1], tmp_path / "hf")
    arguments = tuning((published[0], origin), tmp_path)
    stop_at(2, *arguments)
    tensors = safetensors.numpy.load_file(origin / "model.safetensors")
    tensors["model.norm.weight"][0] += 1
    safetensors.numpy.save_file(tensors, origin / "model.safetensors")
    stop_at(4, *arguments)
    shutil.rmtree(tmp_path / "bases")
    with pytest.raises(TpuflowError, match="now gives others"):
        train(*arguments)


@pytest.mark.full
def test_a_stored_model_gives_only_the_weights_that_are_wanted(published):
    run = Run.read(str(published[1].parent / "storage/runs/one/run.json"))
    model, mesh = catalogue.best_checkpoint(run).model(run), mesh_of(run.settings)
    some = load_model(model, mesh, "float32", wanted={"norm", "norm_lora_a"})[1]
    assert list(some) == ["norm"]
    np.testing.assert_array_equal(some["norm"], load_model(model, mesh, "float32")[1]["norm"])


@pytest.mark.full
@pytest.mark.parametrize("base", ["bfloat16", "int8", "int4"])
def test_every_mesh_trains_alike_and_the_export_is_what_was_trained(published, tmp_path, base):
    import torch
    import transformers

    found = []
    meshes = (
        ("accelerator=cpu-1",),
        ("accelerator=cpu-4", "train.mesh.tensor=2", "train.remat=full"),
    )
    for number, mesh in enumerate(meshes):
        run, _ = train(*tuning(published, tmp_path / str(number), f"model.lora.base={base}", *mesh))
        model = catalogue.checkpoints(run)[-1].model(run)
        found.append(logits_of(*load_model(model, mesh_of(run.settings), "float32"), TOKENS))
    np.testing.assert_allclose(*found, atol=1e-3)
    write_hub_model(model, run.layout.tokenizer("bytes"), str(tmp_path / "out"), "float32")
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(Path(it))(
            torch.tensor(TOKENS)
        ).logits.detach()
        for it in (published[1], tmp_path / "out")
    )
    np.testing.assert_allclose(found[1], after, atol=1e-4)
    assert (after - before).abs().max() > 0.05


@pytest.mark.parametrize(("kind", "block", "levels"), [("int8", 96, 127), ("int4", 32, 7)])
def test_a_quantised_weight_is_within_half_a_step_of_its_own_block(kind, block, levels):
    weight = np.random.default_rng(0).normal(size=(6, 96)).astype("f4") * np.logspace(
        -3, 1, 96, dtype="f4"
    )
    values, scales = quantized(weight, kind)
    errors = np.abs(dequantized(values, scales) - weight).reshape(6, -1, block).max(-1)
    assert (errors <= 0.51 * np.abs(weight).reshape(6, -1, block).max(-1) / levels).all()
    assert values.nbytes == weight.size // (1 + (kind == "int4"))


def test_a_frozen_head_gives_the_loss_and_its_gradient_in_one_pass(monkeypatch):
    monkeypatch.setattr(logits, "MAX_PIECE", 16)
    draw = np.random.default_rng(0)
    hidden, table, bias, shares = (
        draw.normal(size=it).astype("f4") for it in ((2, 5, 8), (53, 8), 53, (2, 5))
    )
    targets = draw.integers(0, 53, (2, 5))

    def ours(hidden):
        return (
            Logits(
                hidden, jax.numpy.array(table), Runtime(), jax.numpy.array(bias), True
            ).log_probabilities(targets)
            * shares
        ).sum()

    def plain(hidden):
        every = jax.nn.log_softmax(hidden @ table.T + bias)
        return (jax.numpy.take_along_axis(every, targets[..., None], 2)[..., 0] * shares).sum()

    for found, expected in zip(
        *(jax.jit(jax.value_and_grad(it))(hidden) for it in (ours, plain)), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_dropout_acts_on_the_adapters_alone_and_only_in_training():
    network, _ = network_for("model.lora={rank: 2, dropout: 0.5}")
    weights = jax.jit(network.initial_weights, static_argnums=0)(0)

    @jax.jit
    def differs(weights):
        trained, scored = (
            network.bind(weights, key)(TOKENS, TOKENS * 0 + 1).hidden
            for key in (jax.random.key(1), None)
        )
        return abs(trained - scored).max() > 1e-3

    assert not differs(weights)
    assert differs(weights | {"layers.up_lora_b": weights["layers.up_lora_b"] + 0.1})

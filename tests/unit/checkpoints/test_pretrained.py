"""`model.init_from` and export, as far as they go without `transformers`."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.command import result_of, write_config
from support.data import write_photos
from support.language import DECODER, logits_of, sums, write_jsonl
from support.runs import mesh_of, prepared_run, train
from tpuflow.checkpoints import catalogue, safetensors
from tpuflow.checkpoints.export import export_best
from tpuflow.checkpoints.hub_export import write_hub_model
from tpuflow.checkpoints.loading import load_model
from tpuflow.checkpoints.pretrained.loading import inherited_weights
from tpuflow.checkpoints.pretrained.staging import spec_of
from tpuflow.core.errors import InputError
from tpuflow.engine.network import Network

TOKENS = np.arange(256).reshape(8, 32)
SHORT = ("train.steps=4", "data.validation_share=0")
NO_NAME = ("model.name=", "data.length=32")


def start_of(source, storage, pretrained, *changes):
    run, dataset = prepared_run(
        source, storage, *NO_NAME, f"model.init_from={pretrained}", *changes
    )
    network = Network(spec_of(run, dataset.preprocessing), mesh_of(run.settings), "float32")
    return network, inherited_weights(run, run.pretrained, network)


def last_of(run):
    return load_model(catalogue.checkpoints(run)[-1].model(run), mesh_of(run.settings), "float32")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    source = write_jsonl(folder / "sums.jsonl", sums(200))
    run, _ = train(source, folder / "storage", *DECODER, *SHORT)
    model, tokenizer = catalogue.best_checkpoint(run).model(run), run.layout.tokenizer("bytes")
    write_hub_model(model, tokenizer, str(folder / "hf"), "float32")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(safetensors, "FILE_BYTES", 20_000)
        write_hub_model(model, tokenizer, str(folder / "sharded"), "float32")
    return source, folder, run


def test_an_export_in_several_files_comes_back_on_any_mesh(base, tmp_path):
    source, folder, run = base
    files = list(folder.glob("sharded/*.safetensors"))
    tensors = {name: array for file in files for name, array in load_file(file).items()}
    np.testing.assert_equal(tensors, load_file(folder / "hf/model.safetensors"))
    assert len(files) > 3
    changes = ("accelerator=cpu-6", "train.batch_size=6", "train.mesh.tensor=2")
    _, weights = start_of(source, tmp_path, folder / "sharded", *changes)
    np.testing.assert_equal(jax.device_get(weights), jax.device_get(last_of(run)[1]))


@pytest.mark.full
def test_lora_trains_adapters_alone_and_both_ways_out_merge_them(base, tmp_path):
    source, _, before = base
    lora = (
        f"model.init_from={export_best(before).uri}",
        "model.lora.rank=4",
        "train.learning_rate=.03",
    )
    config = write_config(tmp_path, source, *NO_NAME, *SHORT, *lora)
    run, _ = train(source, tmp_path / "storage", *NO_NAME, *SHORT, *lora)
    network, weights = last_of(run)
    state = catalogue.checkpoints(run)[-1].checksums["optimizer"]
    assert all("lora" in name or name.endswith("count") for name in state)
    for name, frozen in last_of(before)[1].items():
        np.testing.assert_array_equal(weights[name], frozen)
    expected = logits_of(network, weights, TOKENS)
    assert np.abs(expected - logits_of(*last_of(before), TOKENS)).max() > 0.05
    made = result_of("checkpoints", "export", config, "one", tmp_path / "hf")
    assert (made["format"], made["step"]) == ("hf", 4)
    for pretrained in (made["uri"], export_best(run).uri):
        merged = start_of(source, tmp_path / "next", pretrained)
        np.testing.assert_allclose(logits_of(*merged, TOKENS), expected, atol=1e-5)


@pytest.mark.full
def test_a_run_resumes_after_its_origin_is_gone(base, tmp_path):
    source, folder, _ = base
    changes = (*NO_NAME, f"model.init_from={shutil.copytree(folder / 'hf', tmp_path / 'hf')}")
    run, _ = train(source, tmp_path, *changes, *SHORT)
    assert (run.settings.train.learning_rate, run.settings.task) == (5e-5, "language")
    shutil.rmtree(tmp_path / "hf")
    assert train(source, tmp_path, *changes, *SHORT, "train.steps=5")[1].resumed_from_step == 4


def test_a_classifier_keeps_its_body_for_other_classes(photos, tmp_path):
    before, _ = train(photos, tmp_path, *SHORT)
    other = write_photos(tmp_path / "other", 90)
    (other / "red").rename(other / "rose")
    _, weights = start_of(other, tmp_path / "next", export_best(before).uri, "data.length=")
    body = {name: array for name, array in last_of(before)[1].items() if "head" not in name}
    np.testing.assert_equal(jax.device_get(weights), jax.device_get(body))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gemma2"}, "architecture 'gemma2' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act to gelu"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type to dynamic"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 1}}, "rope_scaling.mscale"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"intermediate_size": 48}, r"shape \(32, 64\), but .* \(32, 48\)"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"num_hidden_layers": 1}, "model.layers.1.* has no place"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(base, tmp_path, config, message):
    file = shutil.copytree(base[1] / "hf", tmp_path / "hf") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    with pytest.raises(InputError, match=message):
        start_of(base[0], tmp_path, tmp_path / "hf")


def test_weights_that_are_missing_cut_short_or_pickled_are_refused(base, tmp_path):
    file = shutil.copytree(base[1] / "hf", tmp_path / "hf") / "model.safetensors"
    tensors, content = load_file(file), file.read_bytes()
    norm = "model.layers.1.input_layernorm.weight"
    spoilers = {
        f"{norm} is missing": lambda: save_file(
            {k: tensors[k] for k in tensors if k != norm}, file
        ),
        "I8 values": lambda: save_file(tensors | {norm: np.ones(32, "i1")}, file),
        "lm_head.weight.* has no place": lambda: save_file(
            tensors | {"lm_head.weight": 2 * tensors["model.embed_tokens.weight"]}, file
        ),
        "cut short": lambda: file.write_bytes(content[:-1]),
        "Only safetensors": lambda: file.rename(file.with_name("pytorch_model.bin")),
    }
    for message, spoil in spoilers.items():
        spoil()
        with pytest.raises(InputError, match=message):
            start_of(base[0], tmp_path, tmp_path / "hf")

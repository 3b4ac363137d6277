"""Published models give what their own libraries give, from raw text and photos."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images
from typer.testing import CliRunner

import tpuflow
from support.chats import ANSWER, ASKED, write_llama
from support.command import write_config
from support.exports import exported
from support.language import logits_of, sums, write_jsonl
from support.runs import mesh_of, prepared_run, settings_for, whole_run
from tpuflow.checkpoints.pretrained.loading import inherited_weights
from tpuflow.checkpoints.pretrained.staging import spec_of
from tpuflow.cli.main import app
from tpuflow.core.errors import InputError
from tpuflow.engine.network import Network
from tpuflow.runs.registry import open_model

pytestmark = pytest.mark.full
MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["The capital of France is Paris.", "Zoë paid 12,50 €!", "The old bridge is closed. " * 70]


def embedder(folder, pooling):
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "model.safetensors", "vocab.txt"]
    shutil.copytree(snapshot_download(MINILM, allow_patterns=wanted), folder)
    config = {"word_embedding_dimension": 384, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling/config.json").write_text(json.dumps(config | {pooling: True}))
    return folder


@pytest.mark.parametrize("pooling", ["", "pooling_mode_cls_token"])
def test_embeddings_are_those_of_sentence_transformers(tmp_path, pooling):
    from sentence_transformers import SentenceTransformer

    place = str(embedder(tmp_path / "model", pooling)) if pooling else MINILM
    ours = tpuflow.load_model(place if pooling else f"hf:{place}").predict(TEXTS)["prediction"]
    theirs = SentenceTransformer(place, device="cpu").encode(TEXTS)
    print(f"within {np.abs(ours.to_pylist() - theirs).max():.1e}")
    np.testing.assert_allclose(ours.to_pylist(), theirs, atol=1e-4, rtol=0)


def test_an_adapter_pools_and_cuts_in_its_own_way(tmp_path):
    from peft import LoraConfig
    from sentence_transformers import SentenceTransformer

    theirs = SentenceTransformer(str(embedder(tmp_path / "base", "pooling_mode_cls_token")))
    theirs.add_adapter(LoraConfig(r=2, task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    theirs.max_seq_length, theirs.tokenizer.truncation_side = 9, "left"
    theirs.save(str(adapter := tmp_path / "adapter"))
    changed(adapter / "tokenizer_config.json", truncation_side="left")
    changed(tmp_path / "base/1_Pooling/config.json", pooling_mode_weightedmean_tokens=True)
    ours = tpuflow.load_model(adapter).predict(TEXTS)["prediction"].to_pylist()
    np.testing.assert_allclose(ours, theirs.encode(TEXTS), atol=1e-4)


def changed(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.mark.long
def test_a_rerankers_length_holds_on_import_and_export(tmp_path):
    from sentence_transformers import CrossEncoder

    pairs = [{"a": "Is the bridge open?", "b": text} for text in TEXTS]
    texts = [tuple(pair.values()) for pair in pairs]
    CrossEncoder(RERANKER, max_length=12).save(str(folder := tmp_path / "model"))
    changed(folder / "tokenizer_config.json", truncation_side="left")
    model = tpuflow.load_model(folder, {"data.input": "a,b", "predict.batch_size": 3})
    ours = model.predict(pairs)["prediction"].to_pylist()
    assert ours == pytest.approx(CrossEncoder(str(folder)).predict(texts), abs=1e-3)
    rows = [{"a": f"q{n}", "b": "yes", "label": n % 3} for n in range(60)]
    changes = ("model.name=", f"model.init_from={folder}", "task=regress", "data.input=a,b")
    changes += ("data.length=10", "train.steps=1", "task_options.loss=squared")
    settings = settings_for(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "s", *changes)
    out = exported(settings, tmp_path / "out", "hf", uri := whole_run(settings).model)
    ours = tpuflow.load_model(uri).predict(pairs)["prediction"].to_pylist()
    assert ours == pytest.approx(CrossEncoder(str(out)).predict(texts), abs=1e-3)
    usage = folder / "config_sentence_transformers.json"
    changed(usage, prompts={"q": "find: "}, default_prompt_name="q")
    with pytest.raises(InputError, match="default prompt"):
        tpuflow.load_model(folder)


def test_a_pooling_that_is_not_implemented_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="weightedmean"):
        tpuflow.load_model(embedder(tmp_path / "model", "pooling_mode_weightedmean_tokens"))


def test_a_reranker_gives_its_logit():
    from sentence_transformers import CrossEncoder

    pairs = [{"a": "Is the bridge open?", "b": text} for text in TEXTS]
    ours = tpuflow.load_model(f"hf:{RERANKER}", {"data.input": "a,b", "predict.batch_size": 3})
    theirs = CrossEncoder(RERANKER, device="cpu").predict([tuple(p.values()) for p in pairs])
    assert ours.predict(pairs)["prediction"].to_pylist() == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_photos_get_the_classes_of_the_pipeline(tmp_path, name):
    import transformers

    for number, array in enumerate(load_sample_images().images):
        Image.fromarray(array).save(tmp_path / f"{number}.jpg")
        Image.fromarray(array[:, 200:485]).resize((1140, 1708)).save(
            tmp_path / f"{number}-tall.jpg"
        )
    ours = tpuflow.load_model(f"hf:{name}", {"predict.batch_size": 4}).predict(tmp_path).to_pydict()
    classify = transformers.pipeline("image-classification", name, device="cpu")
    theirs = [classify(str(tmp_path / file))[0] for file in ours["id"]]
    print(np.abs(np.array(ours["score"]) - [best["score"] for best in theirs]).max())
    assert ours["prediction"] == [best["label"] for best in theirs]
    assert ours["score"] == pytest.approx([best["score"] for best in theirs], abs=5e-3)


@pytest.mark.parametrize(
    "given",
    [
        {"eos_token_id": list(range(1, 40))},
        {"generation": {"eos_token_id": 1, "repetition_penalty": 3.0}},
        {
            "generation": {
                "eos_token_id": list(range(90)),
                "min_new_tokens": 5,
                "suppress_tokens": list(range(100, 180)),
            }
        },
    ],
    ids=["ends in config.json", "repetition", "suppressed"],
)
def test_a_model_generates_and_stops_as_in_transformers(tmp_path, given):
    import transformers

    folder = write_llama(tmp_path / "model", **given)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompts = [{"text": text} for text in ("one", "two more", "and a third one", "4")]
    ours = tpuflow.load_model(folder, {"predict.max_new_tokens": 24}).predict(prompts)
    for prompt, tokens in zip(prompts, ours["token_ids"].to_pylist(), strict=True):
        ids = tokenizer(prompt["text"], return_tensors="pt").input_ids
        assert tokens == theirs.generate(ids, max_new_tokens=24)[0, ids.shape[1] :].tolist()
    assert "stop" in ours["finish"].to_pylist() or "repetition_penalty" in str(given)


def test_a_search_that_is_not_implemented_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="sets num_beams to 4"):
        tpuflow.load_model(write_llama(tmp_path / "model", generation={"num_beams": 4}))


def test_each_export_has_its_own_generation_config_and_dtype(tmp_path):
    import safetensors

    source, sources = write_jsonl(tmp_path / "a.jsonl", sums(60)), {"a": "bfloat16", "b": "float32"}
    for number, (name, dtype) in enumerate(sources.items()):
        write_llama(tmp_path / name, dtype, {"eos_token_id": 1, "top_k": 10 + number})
        changes = ("model.name=", f"model.init_from={tmp_path / name}", "data.length=64")
        settings = settings_for(
            source, tmp_path / "storage", *changes, f"name={name}", "train.steps=1"
        )
        sources[name] = dtype, whole_run(settings, run_id=name).model
    config = write_config(tmp_path, source)
    for number, (name, (dtype, uri)) in enumerate(sources.items()):
        if name == "a":  # as the first release stored it
            stored = json.loads((file := Path(uri, "model.json")).read_text())
            del stored["seal"], stored["seen"], stored["lineage"]["dtype"]
            del stored["spec"]["preprocessing"]["generation"]
            file.write_text(json.dumps(stored))
        out = tmp_path / f"{name}-out"
        assert (
            CliRunner().invoke(app, ["export", str(config), str(out), "--model", uri]).exit_code
            == 0
        )
        generation = json.loads((out / "generation_config.json").read_text())
        assert (generation["top_k"], generation["eos_token_id"]) == (10 + number, [1, 3])
        with safetensors.safe_open(out / "model.safetensors", "pt") as tensors:
            assert str(tensors.get_tensor("lm_head.weight").dtype) == f"torch.{dtype}"


def test_a_stored_embedder_is_pooled_as_its_source(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": f"note {n}"} for n in range(60)])
    import transformers
    from sentence_transformers import SentenceTransformer

    folder = embedder(tmp_path / "model", "pooling_mode_cls_token")
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(**shape, intermediate_size=16)).save_pretrained(
        folder
    )
    changes = ("model.name=", f"model.init_from={folder}", "task=masked", "data.length=16")
    uri = whole_run(settings_for(source, tmp_path / "storage", *changes, "train.steps=1")).model
    expected = open_model(uri).spec
    out = exported(settings_for(source, tmp_path / "storage"), tmp_path / "out", "hf", uri)
    ours = tpuflow.load_model(uri).predict(TEXTS)["prediction"].to_pylist()
    np.testing.assert_allclose(ours, SentenceTransformer(str(out)).encode(TEXTS), atol=1e-5)
    stored = json.loads((file := Path(uri, "model.json")).read_text())
    del stored["seal"], stored["seen"]
    for name in ("pooling", "normalize", "embedded_length"):
        del stored["spec"]["options"][name]
    file.write_text(json.dumps(stored))
    assert open_model(uri).spec == expected and expected.options["pooling"] == "cls"


def test_lora_is_refused_where_it_could_never_end_an_answer(tmp_path):
    import safetensors.numpy

    file = write_llama(tmp_path / "model") / "model.safetensors"
    chats = [{"messages": [ASKED | {"content": str(n)}, ANSWER]} for n in range(60)]
    source = write_jsonl(tmp_path / "a.jsonl", chats)
    changes = ("model.name=", f"model.init_from={file.parent}", "model.lora.rank=2")
    prepared_run(source, tmp_path / "s", *changes)
    tensors = safetensors.numpy.load_file(file)
    tensors["lm_head.weight"][3] = tensors["lm_head.weight"][2]
    safetensors.numpy.save_file(tensors, file)
    with pytest.raises(InputError, match=r"ends answers with <\|im_end\|>"):
        prepared_run(source, tmp_path / "s", *changes, run_id="two")


def test_yarn_stretches_the_length_that_the_model_was_made_for(tmp_path):
    import torch
    import transformers

    folder = write_llama(tmp_path / "model", max_position_embeddings=32_768)
    yarn = "model.options={rope_scaling: {rope_type: yarn, factor: 4}}"
    changes = ("model.name=", f"model.init_from={folder}", "data.length=256", yarn)
    run, dataset = prepared_run("synthetic", tmp_path, *changes)
    network = Network(spec_of(run, dataset.preprocessing), mesh_of(run.settings), "float32")
    tokens = np.random.default_rng(0).integers(0, 276, (1, 256))
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    rope["original_max_position_embeddings"] = 32_768
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, rope_parameters=rope)
    ours = logits_of(network, inherited_weights(run, run.pretrained, network), tokens)
    np.testing.assert_allclose(ours, theirs(torch.tensor(tokens)).logits.detach(), atol=1e-3)

"""Models of images and encoders of text, imported, against `transformers`."""

import jax
import numpy as np
import pytest

import tpuflow
from support.data import write_csv
from support.families import reviews
from support.language import write_jsonl
from support.runs import mesh_of, prepared_run, rows_of, settings_for, whole_run
from tpuflow.checkpoints.pretrained.loading import inherited_weights
from tpuflow.checkpoints.pretrained.staging import spec_of
from tpuflow.engine.network import Network
from tpuflow.training.train_step import initial_state

pytestmark = pytest.mark.full
BERT, T5 = "google-bert/bert-base-uncased", "google-t5/t5-small"
TEXTS = [
    "The capital of France is Paris.",
    "Zoë paid 12,50 € for crêpes, and then left in a hurry!",
]
PROMPTS = [
    "translate English to German: The house is wonderful.",
    "translate English to French: We walked along the river until the sun went down.",
    "summarize: "
    + "The council met on Monday and agreed to repair the old bridge by spring. " * 12,
    "cola sentence: Him go store.",
]


@pytest.fixture(autouse=True)
def no_gradients():
    import torch

    with torch.no_grad():
        yield


def assert_close(ours, theirs, name):
    print(f"{name}: within {np.abs(np.asarray(ours) - np.asarray(theirs)).max():.1e}")
    assert np.std(np.asarray(theirs)) > 0.1
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)


def start_of(source, storage, pretrained, *changes):
    run, dataset = prepared_run(
        source, storage, "model.name=", f"model.init_from={pretrained}", *changes
    )
    network = Network(spec_of(run, dataset.preprocessing), mesh_of(run.settings), "float32")
    return network, inherited_weights(run, run.pretrained, network), rows_of(run, dataset, "test")


def perturbed(model, folder):
    import torch

    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()


def test_a_vit_gets_a_new_head_for_other_classes_and_keeps_one_for_its_own(photos, tmp_path):
    import torch
    import transformers

    shape = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 48,
    }
    for folder, labels in {"same": ("red", "green", "blue"), "other": "abc"}.items():
        config = transformers.ViTConfig(
            **shape, image_size=16, patch_size=4, id2label=dict(enumerate(labels))
        )
        theirs = perturbed(transformers.ViTForImageClassification(config), tmp_path / folder)
    network, weights, _ = start_of(photos, tmp_path, tmp_path / "same", "accelerator=cpu-4")
    assert network.spec.preprocessing.classes == ("red", "green", "blue") and "head.bias" in weights
    network, weights, _ = start_of(photos, tmp_path, tmp_path / "other")
    assert network.shapes.keys() - weights.keys() == {"head.bias", "head.kernel"}
    images = np.random.default_rng(0).uniform(-1, 1, (2, 16, 16, 3)).astype("f4")
    ours = network.bind(initial_state(network, 0, weights)["weights"]).embedding(images)
    assert_close(ours, theirs.vit(torch.tensor(images).permute(0, 3, 1, 2))[0][:, 0], "a new head")
    changes = ("model.name=", f"model.init_from={tmp_path}/other", "data.image_size=8")
    changes += ("train.learning_rate=0.01", "train.steps=30", "checkpoint.every_steps=30")
    assert whole_run(settings_for(photos, tmp_path, *changes)).metrics["accuracy"] > 0.8


def test_bert_base_gives_the_logits_of_each_document_in_a_packed_row(tmp_path):
    import torch
    import transformers

    for split, texts in {"train": PROMPTS[:1], "test": TEXTS}.items():
        write_jsonl(tmp_path / f"data/{split}.jsonl", [{"text": text} for text in texts])
    changes = ("task=masked", "data.length=48", "data.validation_share=0")
    network, weights, rows = start_of(tmp_path / "data", tmp_path, f"hf:{BERT}", *changes)
    tokens, _, segments = network.task.encode(rows)["input.text"].swapaxes(0, 1)
    inputs = {"tokens": tokens, "segments": segments}
    assert network.task.row.inputs["text"].mask_token == 103
    [ours] = jax.jit(lambda w, x: network.bind(w)(x["tokens"], x["segments"]).whole())(
        weights, inputs
    )
    tokenizer, theirs = (
        transformers.AutoTokenizer.from_pretrained(BERT),
        transformers.BertForMaskedLM.from_pretrained(BERT),
    )
    for number, text in enumerate(TEXTS, 1):
        own, ids = inputs["segments"][0] == number, tokenizer(text)["input_ids"]
        assert inputs["tokens"][0][own].tolist() == ids
        assert_close(ours[own], theirs(torch.tensor([ids])).logits[0], BERT)


def test_a_bert_classifies_pairs_and_embeds_as_transformers_does(tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    shape = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 48,
    }
    config = transformers.BertConfig(**shape, id2label={0: "sad", 1: "glad"})
    theirs = perturbed(transformers.BertForSequenceClassification(config), tmp_path / "pairs")
    theirs.bert.save_pretrained(tmp_path / "bare")
    for folder in ("pairs", "bare"):
        tokenizer.save_pretrained(tmp_path / folder)
    given = tokenizer(
        TEXTS, TEXTS[::-1], padding=True, truncation=True, max_length=20, return_tensors="pt"
    )
    model = tpuflow.load_model(tmp_path / "pairs", {"data.input": "a,b", "data.length": 20})
    found = model.predict([{"a": a, "b": b} for a, b in zip(TEXTS, TEXTS[::-1], strict=True)])
    probabilities = theirs(**given).logits.softmax(1).max(1)
    assert found["prediction"].to_pylist() == [
        config.id2label[n] for n in probabilities.indices.tolist()
    ]
    assert found["score"].to_pylist() == pytest.approx(probabilities.values.tolist(), abs=1e-5)
    vectors = tpuflow.load_model(tmp_path / "bare").predict(TEXTS)["prediction"].to_pylist()
    means = [theirs.bert(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in TEXTS]
    assert_close(vectors, np.stack(means), "embeddings")
    source = write_csv(tmp_path / "a.csv", reviews(100))
    network, weights, _ = start_of(source, tmp_path, tmp_path / "bare")
    assert network.shapes.keys() - weights.keys() == {"head.bias", "head.kernel"}


@pytest.mark.parametrize("name", [T5, pytest.param("google/flan-t5-small", marks=pytest.mark.long)])
def test_t5_gives_the_logits_and_the_greedy_text(tmp_path, name):
    import torch
    import transformers

    tokenizer, theirs = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.T5ForConditionalGeneration.from_pretrained(name),
    )
    given = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    written = theirs.generate(**given, max_new_tokens=24, do_sample=False, num_beams=1)
    texts = tokenizer.batch_decode(written, skip_special_tokens=True)
    found = tpuflow.load_model(f"hf:{name}", {"predict.max_new_tokens": 24}).predict(PROMPTS)
    assert found["prediction"].to_pylist() == texts and all(texts)

    pairs = [
        {"prompt": prompt, "response": text} for prompt, text in zip(PROMPTS, texts, strict=True)
    ]
    write_jsonl(tmp_path / "data/train.jsonl", [{"prompt": "Yes?", "response": "No."}])
    write_jsonl(tmp_path / "data/test.jsonl", pairs)
    changes = ("data.length=320", "data.target_length=96", "data.validation_share=0")
    network, weights, rows = start_of(tmp_path / "data", tmp_path, f"hf:{name}", *changes)
    batch = network.task.encode(rows) | {"mask": np.ones(1)}
    _, segments = batch["input.target"].swapaxes(0, 1)
    [ours] = jax.jit(lambda w: network.task.outputs(network.bind(w), batch).main.whole())(weights)
    for number, pair in enumerate(pairs, 1):
        source, labels = (torch.tensor([tokenizer(text)["input_ids"]]) for text in pair.values())
        assert_close(ours[segments[0] == number], theirs(source, labels=labels).logits[0], name)

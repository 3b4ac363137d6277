"""Every family comes in from `transformers`, and goes back, with the same outputs from raw rows."""

import jax
import numpy as np
import pytest

import tpuflow
from support.data import write_csv
from support.exports import FAMILIES, exported, outputs_of, published, source_for
from support.language import logits_of, write_jsonl
from support.runs import mesh_of, settings_for, train, whole_run
from tpuflow.checkpoints import catalogue
from tpuflow.checkpoints.loading import load_model
from tpuflow.core.errors import InputError

pytestmark = pytest.mark.full
TEXTS = [
    "The film was a delight.",
    "Zoë paid 12,50 € for crêpes, and left!",
    "It is closed. " * 120,
]
LONG = pytest.mark.long


def assert_close(ours, theirs, name, rtol=0):
    print(f"{name}: within {np.abs(np.asarray(ours) - np.asarray(theirs)).max():.1e}")
    assert np.ptp(np.asarray(theirs)) > 0.01
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=rtol)


def loaded(kind, folder):
    model, said = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(said.values()), said
    return model


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("roberta", ("model.lora.rank=2",)),
        ("distilbert", ()),
        ("t5", ()),
        ("vit", ("data.image_size=12",)),
        ("resnet", ()),
        *(
            pytest.param(name, (), marks=LONG)
            for name in ("bert", "xlm-roberta", "camembert", "mpnet")
        ),
    ],
)
def test_a_family_comes_in_is_tuned_and_goes_out(tmp_path, family, changes):
    theirs, (source, rows) = (
        published(family, origin := tmp_path / "base"),
        source_for(family, tmp_path),
    )
    assert_close(*outputs_of(origin, theirs, origin, rows), f"{family} in")
    changes += (
        "model.name=",
        f"model.init_from={origin}",
        "train.steps=4",
        "train.learning_rate=3e-3",
    )
    settings = settings_for(source, tmp_path / "storage", *changes, *FAMILIES[family].changes)
    uri = whole_run(settings).model
    out = exported(settings, tmp_path / "out", "hf", uri)
    assert_close(*outputs_of(uri, loaded(type(theirs), out), out, rows), f"{family} out")


@pytest.mark.parametrize("task", ["regress", pytest.param("tag", marks=LONG)])
def test_a_new_bert_goes_out_with_its_labels_unit_or_its_tags(tmp_path, task):
    import transformers

    labels = [n % 7 - 30 if task == "regress" else ["a", "b", "a, b"][n % 3] for n in range(150)]
    source = write_csv(
        tmp_path / "a.csv",
        [{"text": f"note {n} of some", "label": it} for n, it in enumerate(labels)],
    )
    changes = (
        "model.name=bert",
        "model.options={layout: original, width: 16, depth: 1}",
        f"task={task}",
    )
    settings = settings_for(
        source, tmp_path / "storage", *changes, "train.steps=4", "train.learning_rate=0.02"
    )
    uri = whole_run(settings).model
    out = exported(settings, tmp_path / "out", "hf", uri)
    theirs = loaded(transformers.AutoModelForSequenceClassification, out)
    ours, expected = outputs_of(uri, theirs, out, ["note 1", "another"])
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


def test_what_has_no_form_there_is_refused_by_name(tmp_path):
    source, _ = source_for("bert", tmp_path)
    run, _ = train(
        source, tmp_path / "storage", "model.name=bert", "model.options.depth=1", "train.steps=1"
    )
    for as_format, message in {
        "hf": "the layout rotary",
        "peft": "trained with model.lora",
    }.items():
        with pytest.raises(InputError, match=message):
            exported(run, tmp_path / "out", as_format)
        assert not (tmp_path / "out").exists()


@LONG
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_a_published_masked_model_has_its_logits_in_and_out(tmp_path, name):
    import torch
    import transformers

    write_jsonl(tmp_path / "data/train.jsonl", [{"text": TEXTS[0]}])
    write_jsonl(tmp_path / "data/test.jsonl", [{"text": TEXTS[1]}])
    changes = ("model.name=", f"model.init_from=hf:{name}", "task=masked", "data.length=32")
    changes += (
        "model.lora.rank=1",
        "train.steps=1",
        "train.batch_size=1",
        "train.learning_rate=1e-12",
    )
    run, _ = train(tmp_path / "data", tmp_path / "storage", *changes, "data.validation_share=0")
    model = catalogue.checkpoints(run)[-1].model(run)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        TEXTS[1], return_tensors="pt"
    ).input_ids
    with jax.default_matmul_precision("highest"):
        ours = logits_of(*load_model(model, mesh_of(run.settings), "float32"), tokens.numpy())
    out = exported(run, tmp_path / "out", "hf")
    assert transformers.AutoTokenizer.from_pretrained(out)(TEXTS[1]).input_ids == tokens[0].tolist()
    for place in (name, out):
        theirs = transformers.AutoModelForMaskedLM.from_pretrained(place, dtype=torch.float64)
        assert_close(ours, theirs(tokens).logits.detach(), place, 1e-6)  # XLM-R's reach 100


def test_a_classifier_that_was_published_with_only_its_vocabulary_predicts():
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    theirs = transformers.pipeline("text-classification", name, device="cpu")(TEXTS[:2])
    ours = tpuflow.load_model(f"hf:{name}", {"data.length": 32, "predict.batch_size": 2}).predict(
        TEXTS[:2]
    )
    assert ours["prediction"].to_pylist() == [it["label"] for it in theirs]
    assert ours["score"].to_pylist() == pytest.approx([it["score"] for it in theirs], abs=1e-5)


@LONG
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_more_embedders_give_the_vectors_of_sentence_transformers(name):
    from sentence_transformers import SentenceTransformer

    ours = tpuflow.load_model(f"hf:{name}").predict(TEXTS)["prediction"].to_pylist()
    assert_close(ours, SentenceTransformer(name, device="cpu").encode(TEXTS), name)

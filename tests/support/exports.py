"""Tiny models of each family as `transformers` saves them, and their outputs on both sides."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from typer.testing import CliRunner

import tpuflow
from support.data import write_csv, write_photos
from support.language import sums, write_jsonl
from tpuflow.cli.main import app
from tpuflow.config.run_form import as_document

WORDS = ["good", "bad", "film", "dots", "fine", "dull", ".", ":", *"0123456789"]


class Family(NamedTuple):
    kind: str
    config: dict
    changes: tuple = ()


_LAYERS = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
_TEXT = {
    "vocab_size": 32,
    "max_position_embeddings": 40,
    "pad_token_id": 1,
    "id2label": {0: "bad", 1: "good"},
}
_COLOURS = {"id2label": dict(enumerate(["blue", "green", "red"]))}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2, "vocab_size": 32}
_T5 |= {
    "feed_forward_proj": "gated-gelu",
    "decoder_start_token_id": 1,
    "pad_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "bert": Family("BertForSequenceClassification", _LAYERS | _TEXT),
    "roberta": Family("RobertaForSequenceClassification", _LAYERS | _TEXT | {"type_vocab_size": 1}),
    "xlm-roberta": Family("XLMRobertaForSequenceClassification", _LAYERS | _TEXT),
    "camembert": Family("CamembertForSequenceClassification", _LAYERS | _TEXT),
    "mpnet": Family("MPNetForSequenceClassification", _LAYERS | _TEXT),
    "distilbert": Family(
        "DistilBertForSequenceClassification",
        {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48} | _TEXT,
    ),
    "t5": Family("T5ForConditionalGeneration", _T5, ("data.length=32",)),
    "vit": Family(
        "ViTForImageClassification", _LAYERS | _COLOURS | {"image_size": 16, "patch_size": 4}
    ),
    "resnet": Family(
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]} | _COLOURS,
    ),
}


def published(family, folder):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, FAMILIES[family].kind)
    model = kind(kind.config_class(**FAMILIES[family].config)).eval()
    for weight in model.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    model.save_pretrained(folder)
    if family == "vit":
        transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    elif family == "resnet":
        transformers.ConvNextImageProcessorPil(size={"shortest_edge": 16}).save_pretrained(folder)
    else:
        numbers = {word: n for n, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", *WORDS])}
        inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<unk>"))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Split(
            tokenizers.Regex(r"[a-z]+|\S"), "removed", True
        )
        first = "" if family == "t5" else "<s> "
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            f"{first}$A </s>", f"{first}$A </s> $B:1 </s>:1", [("<s>", 0), ("</s>", 2)]
        )
        special = {"pad_token": "<pad>", "eos_token": "</s>"}
        transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(
            folder
        )
    return model


def source_for(family, folder):
    """Return data to train on, and a few raw rows."""
    if family in ("vit", "resnet"):
        noise = np.random.default_rng(0).integers(0, 256, (3, 24, 36, 3), np.uint8)
        return write_photos(folder / "photos", 90), list(map(Image.fromarray, noise))
    if family == "t5":
        return write_jsonl(folder / "a.jsonl", sums(100)), sums(3)
    texts = [f"{'good' if n % 2 else 'bad'} film {n}" + " fine" * (n % 3) for n in range(120)]
    return write_csv(
        folder / "a.csv", [{"text": it, "label": it.split()[0]} for it in texts]
    ), texts[:3]


def exported(run, out, as_format, model=""):
    """`run` may be its settings, if there is a `model`."""
    config = out.with_suffix(".yaml")
    config.write_text(as_document(getattr(run, "settings", run)))
    line = (
        ["export", config, out, "--model", model]
        if model
        else ["checkpoints", "export", config, run.run_id, out]
    )
    done = CliRunner().invoke(app, [*map(str, line), "--format", as_format], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return out


def outputs_of(ours, theirs, files, rows):
    """From raw rows on both sides: log-probabilities, values, or the losses of responses."""
    import torch
    import transformers

    is_pair = isinstance(rows[0], dict)
    found = tpuflow.load_model(Path(ours), {"predict.output": "score"} if is_pair else {}).predict(
        rows
    )
    with torch.no_grad():
        if isinstance(rows[0], Image.Image):
            given = transformers.AutoImageProcessor.from_pretrained(files, backend="pil")(
                rows, return_tensors="pt"
            )
        elif is_pair:
            read = transformers.AutoTokenizer.from_pretrained(files)
            each = (
                read(it["prompt"], text_target=it["response"], return_tensors="pt") for it in rows
            )
            return np.array(found["prediction"]), np.array(
                [theirs.eval()(**it).loss for it in each]
            )
        else:
            given = transformers.AutoTokenizer.from_pretrained(files)(
                rows, padding=True, return_tensors="pt"
            )
        logits = theirs.eval()(**given).logits
    if "scores" not in found.column_names:
        return np.array(found["prediction"]), logits[:, 0].numpy()
    names = [name for _, name in sorted(theirs.config.id2label.items())]
    scores = np.log([[dict(it)[name] for name in names] for it in found["scores"].to_pylist()])
    has_tags = theirs.config.problem_type == "multi_label_classification"
    return scores, (logits.sigmoid().log() if has_tags else logits.log_softmax(1)).numpy()

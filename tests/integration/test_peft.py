"""Adapters go in from PEFT and out to it."""

import json
from pathlib import Path

import numpy as np
import pytest

import tpuflow
from support.command import ROOT
from support.exports import FAMILIES, exported, outputs_of, published, source_for
from support.language import logits_of
from support.runs import mesh_of, settings_for, train, whole_run
from tpuflow.checkpoints import catalogue
from tpuflow.checkpoints.loading import load_model
from tpuflow.core.columns import to_numpy
from tpuflow.core.errors import InputError
from tpuflow.data.batch_order import BatchOrder
from tpuflow.data.blocks import Blocks
from tpuflow.preflight.orders import main_order
from tpuflow.runs.metrics_log import read_metrics

pytestmark = pytest.mark.full
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def adapted(model, folder, **options):
    import peft
    import torch

    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    for name, weight in model.named_parameters():
        weight.data += (
            0.02 * torch.randn_like(weight) if weight.requires_grad and "lora_A" not in name else 0
        )
    model.save_pretrained(folder)
    return model


def test_ten_steps_on_smollm2_are_pefts_and_the_adapter_goes_back(tmp_path):
    import peft
    import torch
    import transformers

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)

    theirs = adapted(base(), tmp_path / "in", target_modules="all-linear")
    changes = ("model.name=", f"model.init_from={tmp_path}/in", "data.length=80", "train.steps=10")
    changes += ("train.batch_size=1", "train.schedule=constant", "train.warmup_share=0")
    changes += ("checkpoint.every_steps=10", "data.validation_share=0")
    run, _ = train(ROOT / "examples/data/requests.jsonl", tmp_path / "storage", *changes)
    dataset = main_order(run).found()
    blocks = Blocks(run.layout, dataset.splits["train"])
    planes = to_numpy(blocks.read(0), "text", dataset.preprocessing.row.inputs["text"])
    trained, losses = [it for it in theirs.parameters() if it.requires_grad], []
    optimizer = torch.optim.AdamW(trained, 3e-4, (0.9, 0.95), weight_decay=0.05)
    for step in range(10):
        [row] = BatchOrder(blocks.sizes, 1, 0).locate(step, np.arange(1))[1]
        tokens, targets, _ = torch.tensor(planes[row][:, planes[row, 2] == 1], dtype=torch.long)
        assert planes[row, 2].max() == 1
        loss = torch.nn.functional.cross_entropy(
            theirs(tokens[None]).logits[0], targets, ignore_index=-1
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    ours = [line["loss"] for line in read_metrics(run)]
    print(f"losses within {np.abs(np.subtract(ours, losses)).max():.1e}")
    np.testing.assert_allclose(ours, losses, atol=1e-3, rtol=0)
    assert losses[-1] < losses[0] - 0.3

    out = exported(run, tmp_path / "out", "peft")
    last = catalogue.checkpoints(run)[-1]
    again = peft.AutoPeftModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    logits = logits_of(
        *load_model(last.model(run), mesh_of(run.settings), "float32"), tokens[None].numpy()
    )
    print(f"logits within {np.abs(logits - again(tokens[None]).logits.detach().numpy()).max():.1e}")
    np.testing.assert_allclose(logits, again(tokens[None]).logits.detach(), atol=5e-4, rtol=0)
    files = [it for it in Path(catalogue.checkpoint_uri(run, 10)).rglob("*") if it.is_file()]
    ratio = (
        sum(it.stat().st_size for it in files) / (out / "adapter_model.safetensors").stat().st_size
    )
    print(f"a checkpoint is {ratio:.2f} times the adapter")
    assert ratio <= 4


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "bert",
            {
                "target_modules": ["query", "intermediate.dense"],
                "task_type": "SEQ_CLS",
                "use_rslora": True,
            },
        ),
        ("vit", {"target_modules": ["v_proj", "o_proj", "fc2"], "modules_to_save": ["classifier"]}),
        ("t5", {"target_modules": ["q", "v", "wi_1"], "task_type": "SEQ_2_SEQ_LM"}),
        pytest.param(
            "distilbert",
            {"target_modules": ["lin1"], "task_type": "SEQ_CLS"},
            marks=pytest.mark.long,
        ),
        pytest.param(
            "roberta", {"target_modules": ["value"], "task_type": "SEQ_CLS"}, marks=pytest.mark.long
        ),
    ],
)
def test_an_adapter_predicts_as_in_peft_and_is_trained_on_and_goes_back(tmp_path, family, options):
    import peft

    kind, origin = type(model := published(family, tmp_path / "base")), tmp_path / "base"
    theirs = adapted(kind.from_pretrained(origin), tmp_path / "in", **options)
    source, rows = source_for(family, tmp_path)
    ours, expected = outputs_of(tmp_path / "in", theirs, origin, rows)
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)
    assert np.abs(expected - outputs_of(origin, model, origin, rows)[1]).max() > 1e-2

    changes = ("model.name=", f"model.init_from={origin}", f"model.lora.adapter={tmp_path}/in")
    changes += ("model.lora.dropout=0.1", "train.steps=4", "train.learning_rate=0.01")
    settings = settings_for(source, tmp_path / "storage", *changes, *FAMILIES[family].changes)
    uri = whole_run(settings).model
    out = exported(settings, tmp_path / "out", "peft", uri)
    head = json.loads((out / "head_config.json").read_text()) if family != "t5" else {}
    head |= {"id2label": {n: name for name, n in head["label2id"].items()}} if head else {}
    again = peft.PeftModel.from_pretrained(kind.from_pretrained(origin, **head), out)
    ours, trained = outputs_of(uri, again, out, rows)
    np.testing.assert_allclose(ours, trained, atol=1e-4, rtol=0)
    assert np.abs(trained - expected).max() > 1e-2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights to pissa"),
        ({"rank_pattern": {"query": 2}}, "rank_pattern"),
        ({"layers_to_transform": [1]}, "every layer must have the same"),
        ({"target_modules": ["query", "pooler.dense"]}, "pooler.dense.lora_A"),
        ({"modules_to_save": ["word_embeddings"]}, "holds all of embeddings.word_embeddings"),
    ],
)
def test_an_adapter_that_would_give_other_results_is_refused_by_name(tmp_path, options, message):
    kind = type(published("bert", tmp_path / "base"))
    adapted(
        kind.from_pretrained(tmp_path / "base"),
        tmp_path / "in",
        **{"target_modules": ["query"]} | options,
    )
    with pytest.raises(InputError, match=message):
        tpuflow.load_model(tmp_path / "in")

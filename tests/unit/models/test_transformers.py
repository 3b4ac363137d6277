"""Imported and exported models against `transformers`."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from support.command import ROOT, result_of, sets, write_config
from support.language import logits_of, pieces_of, sums, write_jsonl
from support.runs import mesh_of, prepared_run, train, whole_run
from tpuflow.checkpoints import catalogue
from tpuflow.checkpoints.hub_export import write_hub_model
from tpuflow.checkpoints.loading import load_model
from tpuflow.checkpoints.pretrained.loading import inherited_weights
from tpuflow.checkpoints.pretrained.staging import spec_of
from tpuflow.config.settings import Settings
from tpuflow.config.settings_file import load_settings
from tpuflow.core.errors import InputError
from tpuflow.engine.network import Network
from tpuflow.runs.registry import open_model

pytestmark = pytest.mark.full
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": None,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4}
RANDOM_MODELS = {
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "biases": ("llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "mistral": ("mistral", {"sliding_window": 11}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
}


def their_logits(folder, tokens):
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.numpy()


def assert_close(ours, theirs, name):
    print(f"{name}: logits within {np.abs(ours - theirs).max():.1e}")
    assert theirs.std() > 0.5
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)


def imported(run, dataset):
    network = Network(spec_of(run, dataset.preprocessing), mesh_of(run.settings), "float32")
    return network, inherited_weights(run, run.pretrained, network)


@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_a_random_model_goes_in_is_tuned_and_comes_out(name, tmp_path):
    import torch
    import transformers

    family, options = RANDOM_MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # biases and norms too, which start as zeros and ones
        weight.data += 0.15 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "in", max_shard_size="200KB")
    source, tokens = write_jsonl(tmp_path / "a.jsonl", sums(300)), np.arange(256).reshape(2, 128)
    changes = ("model.name=", f"model.init_from={tmp_path}/in", "data.tokenizer=bytes")
    changes += ("accelerator=cpu-4", "train.mesh.tensor=2", "train.learning_rate=0.01")
    changes += ("train.steps=3", "data.validation_share=0", f"model.lora.rank={4 * ('q' in name)}")
    run, dataset = prepared_run(source, tmp_path, *changes[:-1])
    before = their_logits(tmp_path / "in", tokens)
    assert_close(logits_of(*imported(run, dataset), tokens), before, name)

    run, _ = train(source, tmp_path, *changes)
    tuned = catalogue.best_checkpoint(run).model(run)
    write_hub_model(tuned, run.layout.tokenizer("bytes"), str(tmp_path / "out"), "float32")
    after = their_logits(tmp_path / "out", tokens)
    ours = logits_of(*load_model(tuned, mesh_of(run.settings), "float32"), tokens)
    assert_close(ours, after, f"{name}, tuned")
    assert np.abs(after - before).max() > 0.1
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == family


def test_smollm2_has_the_logits_and_the_chat_tokens_of_transformers(tmp_path):
    import transformers

    said = ["What is 2 + 2?", "It is 4. ✓", "And twice that?", " Eight.\n"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(said)]
    for split, chat in {"train": messages[2:], "test": messages}.items():
        write_jsonl(tmp_path / f"data/{split}.jsonl", [{"messages": chat}])
    changes = ("model.name=", f"model.init_from=hf:{SMOL}", "data.length=128")
    run, dataset = prepared_run(tmp_path / "data", tmp_path, *changes)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    ids = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
    [(tokens, targets)] = pieces_of(run, dataset, "test").values()
    assert tokens == ids[:-1]  # the last, a line break, is only a target
    learnt = tokenizer.decode([target for target in targets if target >= 0])
    assert learnt.replace("\n ", " ") == "It is 4. ✓<|im_end|> Eight.\n<|im_end|>\n"
    ids = np.array([ids])
    assert_close(logits_of(*imported(run, dataset), ids), their_logits(SMOL, ids), "SmolLM2")


@pytest.mark.long
def test_the_fine_tuning_example_exports_what_transformers_loads(tmp_path):
    import torch
    import transformers

    config = ROOT / "examples/finetune.yaml"
    changes = (f"storage={tmp_path}", "train.epochs=0.01", "data.length=96", "promote.threshold=")
    changes += ("data.validation_share=0", "data.test_share=0.02")
    result = dict(whole_run(load_settings(config, changes)))
    assert result["metrics"].keys() >= {"exact_match", "rougeL"}
    options = ("--model", result["model"], "--dtype", "float32", *sets(*changes))
    out = result_of("export", config, tmp_path / "out", *options)["uri"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    first = pq.read_table(result["predictions"]).to_pylist()[0]
    lines = (ROOT / "examples/data/requests.jsonl").read_text().splitlines()
    row = json.loads(lines[int(first["id"].partition(":")[2]) - 1])
    turns = [{"role": "user", "content": row["prompt"]}]
    turns += [{"role": "assistant", "content": row["response"]}]
    ids = np.array([tokenizer.apply_chat_template(turns, return_dict=True)["input_ids"]])
    theirs = their_logits(out, ids)
    tuned = load_model(open_model(result["model"]), mesh_of(Settings(name="x")), "float32")
    assert_close(logits_of(*tuned, ids), theirs, "SmolLM2, tuned")
    assert np.abs(theirs - their_logits(SMOL, ids)).max() > 0.5
    count = first["tokens"]
    assert tokenizer.decode(ids[0, -count:]) == row["response"] + "<|im_end|>\n"
    loss = torch.nn.functional.cross_entropy(
        torch.tensor(theirs[0, -count - 1 : -1]), torch.tensor(ids[0, -count:])
    )
    assert first["prediction"] == pytest.approx(float(loss), abs=1e-4)


@pytest.mark.long
def test_a_model_from_scratch_comes_with_a_tokenizer_that_transformers_loads(tmp_path):
    import transformers

    changes = ("model.name=decoder", "data.length=32", "train.steps=2")
    config = write_config(tmp_path, ROOT / "examples/data/forecasts.txt", *changes)
    whole_run(load_settings(config, ["data.validation_share=0"]))
    out = result_of("export", config, tmp_path / "out", "--dtype", "bfloat16")["uri"]
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(out), "Zoë\t\x7f 雪\u00ad\n"
    assert tokenizer(text)["input_ids"] == [256, *text.encode()]
    assert tokenizer.decode(list(text.encode())) == text
    generate = transformers.pipeline("text-generation", out)
    assert generate("Monday", max_new_tokens=3)[0]["generated_text"].startswith("Monday")


def test_another_architecture_on_the_hub_is_refused(tmp_path):
    with pytest.raises(InputError, match="'gpt2' is not supported"):
        prepared_run("synthetic", tmp_path, "model.init_from=hf:openai-community/gpt2")

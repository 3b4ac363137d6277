"""What batch users ask of generation, through the predict pipeline and beside `transformers`."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pyarrow.parquet as pq
import pytest

import tpuflow
from support.chats import write_llama
from support.language import write_jsonl
from support.runs import launched, settings_for, whole_run
from tpuflow.core.errors import InputError
from tpuflow.inference import predict_job

pytestmark = pytest.mark.full
TEXTS = [f"{'All of these begin alike. ' * (n % 2)}Row {n}{'.' * n}" for n in range(11)]
SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": [1, None]}, "name": {"type": "string", "pattern": "^[ab]{2}$"}},
    "required": ["size", "name"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama") / "model"
    return write_llama(folder, num_key_value_heads=1, max_position_embeddings=128)


def predicted(llama, folder, rows, *changes):
    changes += (
        f"predict.source={write_jsonl(folder / 'in.jsonl', rows)}",
        f"predict.model={llama}",
    )
    return Path(whole_run(settings_for("", folder / "s", *changes), "predict").predictions)


def reference(llama):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    return model, transformers.AutoTokenizer.from_pretrained(llama)


def test_samples_keep_to_top_k_and_have_the_log_probabilities_of_transformers(llama, tmp_path):
    import torch

    changes = ("predict={samples: 3, temperature: 2, top_k: 4, logprobs: 5, max_new_tokens: 9}",)
    rows = [*({"text": text} for text in TEXTS), {"text": "x" * 200}]
    table = pq.read_table(predicted(llama, tmp_path, rows, *changes, "predict.columns=text"))
    *found, failed = table.to_pylist()
    assert [(it["text"], it["sample"]) for it in found] == [(t, n) for t in TEXTS for n in range(3)]
    assert "has room for 119" in failed["error"] and failed["logprobs"] is None
    assert len({it["prediction"] for it in found}) > 30
    model, tokenizer = reference(llama)
    for it in found:
        prompt, new = tokenizer.encode(it["text"]), it["token_ids"]
        logits = model(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1].detach()
        for token, ours, theirs in zip(new, it["logprobs"], logits.log_softmax(-1), strict=True):
            top = theirs.topk(5)
            assert token == ours["token_id"] and token in top.indices[:4]
            assert ours["token"] == tokenizer.decode([token])
            assert ours["logprob"] == pytest.approx(float(theirs[token]), abs=1e-4)
            assert [other["token_id"] for other in ours["top"]] == top.indices.tolist()
            np.testing.assert_allclose([o["logprob"] for o in ours["top"]], top.values, atol=1e-4)


def test_answers_keep_to_a_schema_whose_change_is_another_question(llama, tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    changes = (
        f"predict.json_schema={schema}",
        "predict.temperature=3",
        "predict.max_new_tokens=40",
    )
    rows = [{"prompt": text} for text in TEXTS]
    answers = pq.read_table(predicted(llama, tmp_path, rows, *changes))["prediction"].to_pylist()
    for answer in answers:
        jsonschema.validate(json.loads(answer), SCHEMA)
    assert len(set(answers)) > 2 and all(it.startswith('{"size": ') for it in answers)
    schema.write_text('{"type": "boolean"}')
    with pytest.raises(InputError, match=r"with another predict\.json_schema"):
        predicted(llama, tmp_path, rows, *changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"samples": 2}, "would all be the same"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": "nowhere.json"}, "there is no schema in"),
        ({"logprobs": 0, "output": "score"}, "is for generating text"),
        ({"mesh": {"tensor": 3}}, "must multiply to the 1 devices"),
    ],
)
def test_what_cannot_be_honoured_is_refused(llama, changes, message):
    with pytest.raises(InputError, match=message):
        tpuflow.load_model(llama, {"predict": changes | {"max_new_tokens": 8}})


def test_an_openai_batch_file_is_answered_in_its_own_format(llama, tmp_path):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion

    chat = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
    held = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    bodies = {
        "plain": chat | {"max_tokens": 5, "logprobs": True, "top_logprobs": 2},
        "drawn": chat | {"n": 2, "temperature": 2, "seed": -7, "frequency_penalty": 0},
        "held": chat | {"response_format": held, "max_completion_tokens": 40},
        "text": {"prompt": "Once", "logprobs": 1, "repetition_penalty": 5},
        " room ": {"prompt": ["x" * 125], "max_tokens": 1, "top_p": 0, "temperature": 1},
        "cut": chat | {"response_format": held, "stop": ",", "max_tokens": 40},
        "unasked": chat | {"top_logprobs": 2, "tool_choice": "none"},
        "biased": chat | {"logit_bias": {"5": 1}},
        "long": chat | {"max_tokens": 500},
        "hot": chat | {"top_p": 2},
    }
    rows = [
        {"custom_id": name, "method": "POST", "body": body}
        | {"url": "/v1/completions" if "prompt" in body else "/v1/chat/completions"}
        for name, body in bodies.items()
    ]
    changes = ("predict.format=openai", "predict.max_new_tokens=12", "data.max_rejected_share=1")
    [file] = predicted(llama, tmp_path, rows, *changes).glob("part-*.jsonl")
    lines = {it["custom_id"]: it for it in map(json.loads, file.read_text().splitlines())}
    assert list(lines) == list(bodies)
    assert [lines[name]["error"] for name in [*bodies][:5]] == [None] * 5
    for name, cause in {
        "cut": "a stop text has cut",
        "unasked": "needs logprobs",
        "biased": "logit_bias",
        "long": "max_tokens is 500",
        "hot": "top_p",
    }.items():
        assert cause in lines[name]["error"]["message"] and lines[name]["response"] is None
    plain, drawn, held = (
        ChatCompletion.model_validate(lines[name]["response"]["body"]) for name in [*bodies][:3]
    )
    model, tokenizer = reference(llama)
    asked = tokenizer.apply_chat_template(
        chat["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    new = model.generate(**asked, max_new_tokens=5)[0, (read := asked["input_ids"].shape[1]) :]
    [choice] = plain.choices
    assert choice.message.content == tokenizer.decode(new, skip_special_tokens=True)
    assert (plain.usage.prompt_tokens, plain.usage.total_tokens) == (read, read + 5)
    said = bytes(byte for it in choice.logprobs.content for byte in it.bytes)
    assert said.decode(errors="replace") == tokenizer.decode(new)
    assert choice.finish_reason == "length" and len(choice.logprobs.content[0].top_logprobs) == 2
    assert len({it.message.content for it in drawn.choices}) == 2
    jsonschema.validate(json.loads(held.choices[0].message.content), SCHEMA)
    [choice] = Completion.model_validate(lines["text"]["response"]["body"]).choices
    asked = tokenizer("Once", return_tensors="pt")
    new = model.generate(**asked, max_new_tokens=12, repetition_penalty=5.0)[0, -12:]
    assert choice.text == tokenizer.decode(new, skip_special_tokens=True)


DRAWN = ("predict={temperature: 1, samples: 2, max_new_tokens: 6, shard_rows: 2}",)


@pytest.fixture(scope="module")
def unbroken(llama, tmp_path_factory):
    folder = predicted(llama, tmp_path_factory.mktemp("one"), [{"text": t} for t in TEXTS], *DRAWN)
    return pq.read_table(folder).drop_columns("score")


def test_a_broken_run_goes_on_with_its_missing_shards(llama, unbroken, tmp_path, monkeypatch):
    rows, store, stored = [{"text": text} for text in TEXTS], predict_job.store_unit, []

    def breaking_once(uri, *rest):
        stored.append(uri)
        if len(stored) == 3:
            raise KeyboardInterrupt
        store(uri, *rest)

    monkeypatch.setattr(predict_job, "store_unit", breaking_once)
    with pytest.raises(KeyboardInterrupt):
        predicted(llama, tmp_path, rows, *DRAWN)
    changes = ("accelerator=cpu-4", "predict.mesh.tensor=2", "predict.batch_size=2")
    found = pq.read_table(predicted(llama, tmp_path, rows, *DRAWN, *changes))
    assert found.drop_columns("score") == unbroken
    assert [Path(uri).stem[-1] for uri in stored] == [*"0122345"] and launched == ["predict"]


@pytest.mark.parametrize(
    "changes",
    [
        ("accelerator=cpu-2x1", "predict.mesh.tensor=2"),
        pytest.param(("accelerator=cpu-2x2",), marks=pytest.mark.long),
        pytest.param(("accelerator=cpu-4x1", "predict.mesh.tensor=2"), marks=pytest.mark.long),
    ],
    ids=["one replica on two hosts", "hosts at their own pace", "two replicas of two hosts"],
)
def test_several_hosts_draw_what_one_does(llama, unbroken, tmp_path, changes):
    folder = predicted(llama, tmp_path, [{"text": text} for text in TEXTS], *DRAWN, *changes)
    assert pq.read_table(folder).drop_columns("score") == unbroken


def test_t5_stops_only_at_the_very_text_and_cannot_be_held_to_a_schema():
    name, prompt = "hf:google-t5/t5-small", "translate English to German: The city is old."
    bodies = [{}, {"stop": "\nDie"}, {"stop": " ist"}, {"response_format": {"type": "json_object"}}]
    rows = [{"custom_id": n, "body": it | {"prompt": prompt}} for n, it in enumerate(bodies)]
    model = tpuflow.load_model(name, {"predict.max_new_tokens": 9, "data.max_rejected_share": 1})
    found = model.predict(rows).to_pydict()
    assert found["prediction"] == ["Die Stadt ist alt.", "Die Stadt ist alt.", "Die Stadt", None]
    assert "cannot spell every byte" in found["error"][3]
    with pytest.raises(InputError, match="cannot spell every byte"):
        tpuflow.load_model(name, {"predict.json_schema": SCHEMA})

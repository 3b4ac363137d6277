import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuflow
from support.language import DECODER, write_jsonl
from support.runs import settings_for, whole_run
from tpuflow.inference import batching

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@given(st.lists(st.lists(st.integers(0, 3000), max_size=40), min_size=1, max_size=3))
def test_batches_hold_every_prompt_of_every_host_and_only_the_last_has_idle_rows(hosts):
    needs = np.max([batching.needing(np.array(lengths, int)) for lengths in hosts], 0)
    batches = list(batching.batches(needs, lambda length, left: 1 + 4000 // length % 7))
    room = [batch.length for batch in batches for _ in range(batch.size)]
    assert all(batch.first < max(map(len, hosts)) for batch in batches)
    for lengths in hosts:
        assert (np.sort(lengths)[::-1] <= room[: len(lengths)]).all()
    assert not room or room[0] <= max(32, 1.5 * max(n for lengths in hosts for n in lengths))


@pytest.mark.full
@pytest.mark.long
def test_two_hosts_generate_as_one_though_the_last_shard_leaves_one_idle(tmp_path):
    texts = [{"text": f"row {n} of the text"} for n in range(60)]
    source = write_jsonl(tmp_path / "a.jsonl", texts)
    changes = (*DECODER, "train.steps=2", "model.options.max_length=256", "predict.shard_rows=1")
    changes += ("predict.max_new_tokens=4", "launch.stall_minutes=1")
    # The last is of a new length, so the idle host must compile too.
    prompts = [{"text": text} for text in ("row", "of the", "text " * 20)]
    changes += (f"predict.source={write_jsonl(tmp_path / 'in.jsonl', prompts)}",)
    one = whole_run(settings_for(source, tmp_path / "one", *changes))
    changes += (f"predict.model={one.model}", "accelerator=cpu-2x1")
    two = whole_run(settings_for("", tmp_path / "two", *changes), "predict")
    expected, found = (pq.read_table(run.predictions)["token_ids"] for run in (one, two))
    assert len(found) == 3 and found.to_pylist() == expected.to_pylist()


@pytest.mark.full
@pytest.mark.long
def test_a_trained_model_answers_stops_and_samples_the_same_in_any_batch(tmp_path):
    answers = {"a": "A1!", "b": "B2!", "c": "C3!"}
    pairs = [
        {"prompt": f"{n}:{c}", "response": said} for n in range(150) for c, said in answers.items()
    ]
    asked = [{"prompt": prompt} for prompt in ("7:a", "123:b", "45:c")]
    incoming = write_jsonl(tmp_path / "in.jsonl", [*asked, {"prompt": "x" * 99}, {}])
    changes = (
        *DECODER,
        "train.steps=150",
        "train.learning_rate=0.01",
        "checkpoint.every_steps=150",
    )
    changes += (
        f"predict.source={incoming}",
        "predict.max_new_tokens=8",
        "model.options.max_length=64",
    )
    source = write_jsonl(tmp_path / "a.jsonl", pairs)
    result = whole_run(settings_for(source, tmp_path / "s", *changes, "accelerator=cpu-2"))
    table = pq.read_table(result.predictions).to_pydict()
    assert table["prediction"] == [*answers.values(), None, None] and table["finish"][0] == "stop"
    assert "has room for 56" in table["error"][3] and "no 'prompt'" in table["error"][4]

    def texts(**settings):
        own = {f"predict.{key}": value for key, value in settings.items()}
        model = tpuflow.load_model(result.model, own | {"predict.max_new_tokens": 8})
        return model.predict(asked)["prediction"].to_pylist()

    assert texts(stop=["2!", "3"]) == ["A1!", "B", "C"]
    assert (
        texts(temperature=5, batch_size=1) == texts(temperature=5) != texts(temperature=5, seed=1)
    )


@pytest.mark.full
@pytest.mark.parametrize("batch_size", [3, pytest.param(1, marks=pytest.mark.long)])
def test_greedy_smollm2_gives_the_tokens_of_transformers(tmp_path, batch_size):
    import torch
    import transformers

    questions = [
        "Hi",
        "What is the capital of France?",
        "Sum up: " + "Rain fell on the hills. " * 12,
    ]
    chats = [[{"role": "user", "content": question}] for question in questions]
    rows = [
        {"prompt": questions[0]},
        {"messages": chats[1]},
        {"prompt": questions[2]},
        {"text": "Once upon"},
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    texts = [
        *tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False),
        "Once upon",
    ]
    expected = []
    for text in texts:
        prompt = tokenizer(text, return_tensors="pt")
        whole = model.generate(**prompt, max_new_tokens=12, do_sample=False)
        expected.append(whole[0, prompt.input_ids.shape[1] :].tolist())
    assert len(set(map(len, expected))) > 1
    changes = (
        f"predict.source={write_jsonl(tmp_path / 'a.jsonl', rows)}",
        f"predict.model=hf:{SMOLLM}",
        "predict.max_new_tokens=12",
        f"predict.batch_size={batch_size}",
    )
    settings = settings_for("", tmp_path / "s", *changes)
    table = pq.read_table(whole_run(settings, "predict").predictions)
    assert table["token_ids"].to_pylist() == expected
    assert table["prediction"].to_pylist() == tokenizer.batch_decode(
        expected, skip_special_tokens=True
    )

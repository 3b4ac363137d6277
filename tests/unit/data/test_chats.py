"""Every field of a chat is honoured or refused, and a tuned model ends its answers."""

import json

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from scipy.special import log_softmax
from typer.testing import CliRunner

import tpuflow
from support.chats import ANSWER, ASKED, CHATML, write_tokenizer
from support.command import sets, write_config
from support.language import DECODER, all_pieces, logits_of, write_jsonl
from support.runs import mesh_of, prepared_run, rows_of, settings_for, whole_run
from tpuflow.checkpoints.pretrained.staging import spec_of
from tpuflow.cli.main import app
from tpuflow.config.settings import DataSettings
from tpuflow.core.errors import InputError
from tpuflow.data import file_parts
from tpuflow.data.formats.contract import BadRow
from tpuflow.data.text.documents import document_of
from tpuflow.engine.network import Network
from tpuflow.models.layers.logits import DenseLogits
from tpuflow.models.tasks.base import Outputs
from tpuflow.training.gradients import mean_gradients

CALL = '{"name": "f", "arguments": {"x": 1}}'
THOUGHT, USE = (
    {"type": "thinking", "thinking": "hm"},
    {"type": "tool_use", "name": "f", "input": {"x": 1}},
)


def read(tmp_path, records, template=CHATML, *changes):
    """Return what the model reads and what it learns of each, and the dataset."""
    inner = write_tokenizer(tmp_path / "tokens", template)
    write_jsonl(tmp_path / "data/train.jsonl", records)
    write_jsonl(tmp_path / "data/test.jsonl", [{"text": "other"}])
    own = (f"data.tokenizer={tmp_path}/tokens", "data.length=128", "data.validation_share=0")
    run, dataset = prepared_run(tmp_path / "data", tmp_path / "s", *DECODER, *own, *changes)
    pieces = [own for name, own in sorted(all_pieces(run, dataset).items()) if "train" in name]
    return [
        (ids, inner.decode([t for t in targets if t >= 0], False)) for ids, targets in pieces
    ], dataset


def turns(*pairs):
    return "".join(f"<|im_start|>{role}\n{said}<|im_end|>\n" for role, said in pairs)


@pytest.mark.parametrize(
    ("record", "text", "learnt"),
    [
        *(
            (
                {"messages": [ASKED, ANSWER | {"content": "bad"} | mark, ASKED, ANSWER]},
                turns(("user", "q"), ("assistant", "bad"), ("user", "q"), ("assistant", "a")),
                ["a"],
            )
            for mark in ({"train": False}, {"loss_weight": 0}, {"weight": 0})
        ),
        (
            {"prompt": [ASKED, ANSWER | {"content": "old"}, ASKED], "completion": [ANSWER]},
            turns(("user", "q"), ("assistant", "old"), ("user", "q"), ("assistant", "a")),
            ["a"],
        ),
        (
            {"messages": [ASKED, ANSWER | {"role": "Assistant:"}]},
            turns(("user", "q"), ("assistant", "a")),
            ["a"],
        ),
        ({"messages": [ASKED], "completion": "a"}, turns(("user", "q"), ("assistant", "a")), ["a"]),
        (
            {"messages": [{"role": "developer", "content": "d"}, ASKED, ANSWER]},
            turns(("system", "d"), ("user", "q"), ("assistant", "a")),
            ["a"],
        ),
        (
            {
                "conversations": [
                    {"from": role, "value": said}
                    for role, said in [
                        ("human", "q"),
                        ("function_call", CALL),
                        ("observation", "7"),
                        ("gpt", "a"),
                    ]
                ]
            },
            turns(("user", "q"), ("assistant", CALL), ("tool", "7"), ("assistant", "a")),
            [CALL, "a"],
        ),
        *(
            (record, turns(("user", "q"), ("assistant", "(hm)a")), ["(hm)a"])
            for record in (
                {"messages": [ASKED, ANSWER | {"reasoning": "hm"}]},
                {"messages": [ASKED, ANSWER | {"thinking": "hm"}]},
                {"question": "q", "reasoning": "hm", "answer": "a"},
            )
        ),
        (
            {
                "messages": [
                    ASKED | {"content": [{"type": "input_text", "text": "q"}]},
                    ANSWER | {"content": [THOUGHT, USE]},
                    ASKED | {"content": [{"type": "tool_result", "content": {"n": 7}}]},
                    ANSWER,
                ]
            },
            turns(
                ("user", "q"),
                ("assistant", f"(hm){CALL}"),
                ("tool", '{"n": 7}'),
                ("assistant", "a"),
            ),
            [f"(hm){CALL}", "a"],
        ),
        (
            {"messages": [ASKED, ANSWER], "chat_template_kwargs": {"mode": "fast"}},
            turns(("user", "q"), ("assistant", "a")) + "/fast",
            ["a"],
        ),
    ],
)
def test_a_row_has_the_tokens_of_its_whole_text_and_learns_what_it_asks(
    tmp_path, record, text, learnt
):
    [(ids, found)], _ = read(tmp_path, [record])
    inner = tokenizers.Tokenizer.from_file(str(tmp_path / "tokens/tokenizer.json"))
    assert ids == inner.encode(text, add_special_tokens=False).ids[:-1]
    assert found == "".join(f"{said}<|im_end|>\n" for said in learnt)


def test_rows_that_ask_not_to_be_learnt_are_counted_and_not_rejected(tmp_path):
    rows = [{"prompt": "q", "completion": f"a{n}", "label": n == 1} for n in range(3)]
    rows.append({"messages": [ASKED, ANSWER | {"train": False}, ASKED, ANSWER]})
    found, dataset = read(tmp_path, rows)
    assert [learnt for _, learnt in found] == ["a1<|im_end|>\n", "a<|im_end|>\n"]
    assert (dataset.unlearnt, dataset.rejected) == (2, 0)
    assert [text[:7] for text in dataset.card.warnings] == ["2 rows ", "1 turns"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"messages": [{"role": "critic", "content": "c"}, ASKED, ANSWER]},
            "content of its 'critic'",
        ),
        ({"messages": [ASKED, ANSWER | {"weight": -1}]}, "its weight is -1"),
        ({"messages": [ASKED | {"train": True}, ANSWER]}, "only responses are learnt"),
        ({"messages": [ASKED, ANSWER], "label": 3}, "its label is 3"),
        ({"messages": [ASKED | {"content": [{"type": "image_url"}]}, ANSWER]}, "type 'image_url'"),
        ({"messages": [ASKED, ANSWER | {"content": [{"text": "a", "train": False}]}]}, "own train"),
        ({"messages": [ASKED, ANSWER], "tools": [{"name": "f"}]}, "'tools', for which the chat"),
        (
            {"messages": [ASKED, ANSWER], "chat_template_kwargs": {"x": 1}},
            "'x', for which the chat",
        ),
        ({"messages": [ASKED, ANSWER], "images": ["a.png"]}, "holds images"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(tmp_path, record, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, [record])


def test_a_template_that_never_ends_an_answer_is_refused(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    with pytest.raises(InputError, match="could never stop"):
        read(tmp_path, [{"messages": [ASKED, ANSWER]}], template)


def test_a_text_begins_once_and_a_pair_is_tokenised_whole(tmp_path):
    records = [{"text": "<s>no"}, {"prompt": "Well? ", "completion": "yes"}]
    [(text, _), (pair, learnt)], dataset = read(tmp_path, records, None)
    inner = tokenizers.Tokenizer.from_file(str(tmp_path / "tokens/tokenizer.json"))
    assert text == inner.encode("no").ids and pair == inner.encode("Well? yes").ids
    assert learnt == " yes<|endoftext|>" and dataset.preprocessing.heals_prompts


@pytest.mark.full
def test_a_tuned_model_and_its_export_stop_at_the_token_that_training_taught(tmp_path):
    write_tokenizer(tmp_path / "tokens")
    chats = [{"messages": [ASKED | {"content": str(n)}, ANSWER]} for n in range(200)]
    source = write_jsonl(tmp_path / "a.jsonl", chats)
    changes = (*DECODER, f"data.tokenizer={tmp_path}/tokens", "train.learning_rate=0.01")
    changes += ("train.steps=60", "checkpoint.every_steps=60")
    summary = whole_run(settings_for(source, tmp_path / "storage", *changes))
    found = tpuflow.load_model(summary.model, {"predict.max_new_tokens": 8}).predict(chats[:2])
    assert (
        found.select(["prediction", "finish"]).to_pylist()
        == [{"prediction": "a", "finish": "stop"}] * 2
    )
    config = write_config(tmp_path, source, *changes)
    assert CliRunner().invoke(app, ["export", str(config), str(tmp_path / "out")]).exit_code == 0
    for name in ("generation_config.json", "config.json"):
        assert json.loads((tmp_path / "out" / name).read_text())["eos_token_id"] == [1, 3]
    other = (f"model.init_from={summary.model}", "data.tokenizer=bytes", "name=other")
    with pytest.raises(InputError, match="belong to another tokenizer"):
        prepared_run(source, tmp_path / "storage", *DECODER, *other, run_id="two")


def shown(tmp_path, records, *changes):
    write_tokenizer(tmp_path / "tokens")
    source = write_jsonl(tmp_path / "a.jsonl", records)
    config = write_config(tmp_path, source, *DECODER, "data.length=400", "data.tokenizer=tokens")
    line = ["data", "show", str(config), "--json", "--rows", "3", *sets(*changes)]
    return json.loads(CliRunner().invoke(app, line, catch_exceptions=False).stdout)


def test_data_show_gives_the_first_rows_with_their_learnt_spans_and_the_rejected(tmp_path):
    chats = [{"messages": [ASKED | {"content": f"é{n}"}, ANSWER, ASKED, ANSWER]} for n in range(12)]
    found = shown(tmp_path, [{"other": 1}, *chats], "data.turns=last")
    assert [row["id"] for row in found["rows"]] == ["a.jsonl:2", "a.jsonl:3", "a.jsonl:4"]
    assert found["rows"][1]["text"] == turns(
        ("user", "é1"), ("assistant", "a"), ("user", "q"), ("assistant", "a")
    )
    assert found["rows"][1]["learnt"] == ["a<|im_end|>\n"]
    assert [row["id"] for row in found["rejected"]] == ["a.jsonl:1"]


def test_data_show_goes_on_past_a_part_with_no_good_row(tmp_path, monkeypatch):
    monkeypatch.setattr(file_parts, "MAX_PART_FILES", 1)
    write_jsonl(tmp_path / "b.jsonl", [{"text": "good"}])
    found = shown(tmp_path, [{"other": 1}], f"data.source={tmp_path}/*.jsonl")
    assert [row["id"] for row in (*found["rows"], *found["rejected"])] == ["b.jsonl:1", "a.jsonl:1"]


@pytest.mark.parametrize(("at", "role", "is_prompt"), [(0, "usr", True), (1, "asistant", False)])
def test_a_misspelt_role_is_named(at, role, is_prompt):
    messages = [ASKED, ANSWER]
    meant, messages[at] = messages[at]["role"], messages[at] | {"role": role}
    with pytest.raises(BadRow, match=f"has the role '{role}'. Did you mean '{meant}'"):
        document_of({"messages": messages}, "a", DataSettings(), is_prompt)


def test_a_misspelt_role_among_good_turns_is_refused_and_another_role_is_written(tmp_path):
    def chat(role):
        (folder := tmp_path / role).mkdir()
        return read(folder, [{"messages": [ASKED, ANSWER | {"role": role}, ASKED, ANSWER]}], None)

    with pytest.raises(InputError, match=r"the role 'asistant'\. Did you mean 'assistant'"):
        chat("asistant")
    for role in ("narrator", "user2"):
        [(_, learnt)], _ = chat(role)
        assert learnt.count(ANSWER["content"]) == 1


def test_the_built_in_template_has_a_place_for_tools_and_reasoning(tmp_path):
    call = {"content": None, "reasoning": "hm", "tool_calls": [{"function": json.loads(CALL)}]}
    row = {"messages": [ASKED, ANSWER | call], "functions": [{"name": "f"}]}
    [found] = shown(tmp_path, [row], "data.chat_template=chatml")["rows"]
    tools = '<tools>\n{"type": "function", "function": {"name": "f"}}\n</tools>'
    said = f"<think>\nhm\n</think>\n<tool_call>\n{CALL}\n</tool_call>"
    assert found["text"] == turns(("system", tools), ("user", "q"), ("assistant", said))
    assert found["learnt"] == [f"{said}<|im_end|>\n"]


def test_a_template_of_ones_own_takes_variables_as_text_and_a_row_has_the_last_word(tmp_path):
    (tmp_path / "own.jinja").write_text("\ufeff[{{ tone }}]" + CHATML, newline="\r\n")
    rows = [{"messages": [ASKED, ANSWER]}] * 2
    rows[1] = rows[1] | {"chat_template_kwargs": {"tone": "dry"}}
    changes = "data.chat_template=own.jinja", "data.chat_template_kwargs.tone=%} {{ 'é' }}\\"
    plain = turns(("user", "q"), ("assistant", "a"))
    found = [row["text"] for row in shown(tmp_path, rows, *changes)["rows"]]
    assert found == ["[%} {{ 'é' }}\\]" + plain, "[dry]" + plain]
    with pytest.raises(InputError, match="does not read 'tones'"):
        read(tmp_path / "tokens", rows, CHATML, "data.chat_template_kwargs.tones=dry")


def test_the_loss_weighs_each_turn_and_row(tmp_path):
    chat = [ASKED, ANSWER | {"weight": 0.25}, ASKED, ANSWER | {"content": "b", "loss_weight": 2}]
    write_tokenizer(tmp_path / "tokens")
    write_jsonl(tmp_path / "data/train.jsonl", [{"messages": chat, "sample_weight": 3}])
    write_jsonl(tmp_path / "data/test.jsonl", [{"text": "other"}])
    changes = (
        *DECODER,
        f"data.tokenizer={tmp_path}/tokens",
        "data.length=64",
        "data.validation_share=0",
    )
    run, dataset = prepared_run(tmp_path / "data", tmp_path / "s", *changes)
    network = Network(spec_of(run, dataset.preprocessing), mesh_of(run.settings), "float32")
    weights = network.initial_weights(0)
    batch = network.task.encode(rows_of(run, dataset, "train")) | {"mask": np.ones(1, "f4")}
    tokens, targets, _, segments = batch["input.text"][0]
    logits = logits_of(network, weights, tokens[None], segments[None])[0, targets >= 0]
    losses = -log_softmax(logits, 1)[np.arange(6), targets[targets >= 0]]
    found = jax.jit(lambda w: mean_gradients(network, w, batch, jax.random.key(0), 1)[0])(weights)
    assert found["loss"] == pytest.approx(np.average(losses, weights=[1] * 3 + [8] * 3), 1e-5)
    assert found["loss"] != pytest.approx(losses.mean(), 1e-4)

    task = network.spec.model_copy(update={"task": "support.own:TokenNumbers"}).make_task()
    totals = task.totals(Outputs(DenseLogits(np.zeros((1, 64, 1), "f4"))), batch)
    assert task.measures(totals).metrics["number"] == pytest.approx(targets[targets >= 0].mean())


def test_calls_from_parquet_have_only_their_own_arguments(tmp_path):
    calls = [{"name": "f", "arguments": {name: 1}} for name in "xy"]
    rows = [{"messages": [ASKED, ANSWER | {"tool_calls": [call]}]} for call in calls]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    found = shown(tmp_path, [], f"data.source={tmp_path}/a.parquet")["rows"]
    assert [row["learnt"] for row in found] == [[f"a{json.dumps(it)}<|im_end|>\n"] for it in calls]


def test_rows_that_datasets_has_saved_are_as_they_were_written(tmp_path):
    def tool(**properties):
        return {"name": "f", "parameters": {"properties": properties}}

    def row(tools, arguments):
        call = {"tool_calls": [{"name": "f", "arguments": arguments}]}
        return {"tools": tools, "messages": [ASKED, ANSWER | call]}

    clean = row([tool(x={"type": "number"})], {"x": 1})
    write_jsonl(
        tmp_path / "data/padded.jsonl",
        [row([tool(x={"type": "number"}, y=None)], {"x": 1, "y": None})],
    )
    texts = {name: pa.array(map(json.dumps, clean[name])).cast(pa.json_()) for name in clean}
    lists = {name: pa.ListArray.from_arrays([0, len(it)], it) for name, it in texts.items()}
    pq.write_table(pa.table(lists), tmp_path / "data/typed.parquet")
    write_jsonl(tmp_path / "data/clean.jsonl", [clean])
    found = shown(tmp_path, [], f"data.source={tmp_path}/data", "data.chat_template=chatml")["rows"]
    assert [row["text"] for row in found] == [found[0]["text"]] * 3 and "null" not in found[0][
        "text"
    ]


def test_results_follow_their_calls_where_the_template_shows_no_ids(tmp_path):
    calls = [{"id": name, "name": name, "args": {"n": 1}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name, "content": f"of {name}"} for name in "gf"]
    last = ANSWER | {
        "thinking_blocks": [{"type": "thinking", "thinking": "hm"}, {"data": "secret"}]
    }
    row = {
        "system": [{"type": "text", "text": "s"}],
        "messages": [ASKED, {"role": "ai", "tool_calls": calls}, *results, last],
    }
    said = "".join(json.dumps({"name": name, "arguments": {"n": 1}}) for name in "fg")
    assert shown(tmp_path, [row])["rows"][0]["text"] == turns(
        ("system", "s"),
        ("user", "q"),
        ("assistant", said),
        ("tool", "of f"),
        ("tool", "of g"),
        ("assistant", "(hm)a"),
    )


def test_chats_that_share_only_a_greeting_are_no_copies(tmp_path):
    greeting = ANSWER | {"content": "Welcome to our help desk. " * 9, "weight": 0}
    chats = [{"messages": [greeting, ASKED | {"content": str(n)}, ANSWER]} for n in range(100)]
    _, dataset = prepared_run(
        write_jsonl(tmp_path / "a.jsonl", chats), tmp_path / "s", *DECODER, "data.length=300"
    )
    assert 3 < dataset.source_rows("test") < 20

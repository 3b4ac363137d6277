"""Every field of a chat is honoured or refused, and a tuned model ends its answers."""

import json

import pytest
import tokenizers
from typer.testing import CliRunner

import tpuflow
from support.chats import ANSWER, ASKED, CHATML, write_tokenizer
from support.command import write_config
from support.language import DECODER, all_pieces, write_jsonl
from support.runs import prepared_run, settings_for, whole_run
from tpuflow.cli.main import app
from tpuflow.core.errors import InputError

CALL = '{"name": "f", "arguments": {"x": 1}}'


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
    assert found == "".join(f"{said}<|im_end|>" for said in learnt)


def test_rows_that_ask_not_to_be_learnt_are_counted_and_not_rejected(tmp_path):
    rows = [{"prompt": "q", "completion": f"a{n}", "label": n == 1} for n in range(3)]
    rows.append({"messages": [ASKED, ANSWER | {"train": False}, ASKED, ANSWER]})
    found, dataset = read(tmp_path, rows)
    assert [learnt for _, learnt in found] == ["a1<|im_end|>", "a<|im_end|>"]
    assert (dataset.unlearnt, dataset.rejected) == (2, 0)
    assert [text[:7] for text in dataset.card.warnings] == ["2 rows ", "1 turns"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"messages": [{"role": "critic", "content": "c"}, ASKED, ANSWER]},
            "content of its 'critic'",
        ),
        ({"messages": [ASKED, ANSWER | {"weight": 0.5}]}, "its weight is 0.5"),
        ({"messages": [ASKED | {"train": True}, ANSWER]}, "only responses are learnt"),
        ({"messages": [ASKED, ANSWER], "sample_weight": 3}, "its sample_weight is 3"),
        ({"messages": [ASKED, ANSWER], "tools": [{"name": "f"}]}, "'tools', which the chat"),
        ({"messages": [ASKED, ANSWER], "chat_template_kwargs": {"x": 1}}, "'x', which the chat"),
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


def test_a_tuned_model_and_its_export_stop_at_the_token_that_training_taught(tmp_path):
    write_tokenizer(tmp_path / "tokens")
    chats = [{"messages": [ASKED | {"content": str(n)}, ANSWER]} for n in range(200)]
    source = write_jsonl(tmp_path / "a.jsonl", chats)
    changes = (*DECODER, f"data.tokenizer={tmp_path}/tokens", "train.learning_rate=0.02")
    changes += ("train.steps=20", "checkpoint.every_steps=20")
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

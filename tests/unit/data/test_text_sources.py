import bz2
import gzip
import json
import lzma

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.language import DECODER, all_pieces, pieces_of, sums, write_jsonl
from support.runs import prepared_run
from tpuflow.core.errors import InputError
from tpuflow.core.schema import Column, Schema
from tpuflow.data import file_parts
from tpuflow.data.processors.documents import of_next_tokens
from tpuflow.data.splitting.keys import Key
from tpuflow.data.text.chat import Chat
from tpuflow.data.text.documents import Document
from tpuflow.data.text.packing import Packer
from tpuflow.data.text.tokenizer import Tokens
from tpuflow.preflight.preparation import prepare

BEGIN, END = 256, 257
NOTES = [{"text": f"café {n} – ouvert"} for n in range(60)]  # noqa: RUF001
LINES = "".join(json.dumps(note, ensure_ascii=False) + "\n" for note in NOTES)


def prepared(source, *changes):
    return prepared_run(source, source.parent / "storage", *DECODER, *changes)


def learnt_text(piece):
    return "".join("$" if token == END else chr(token) for token in piece[1] if token >= 0)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", LINES.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.jsonl", LINES.encode("cp1252")),
        ("a.ndjson", LINES.replace('"text"', '" Text "').replace("\n", "\n\n  \n").encode()),
        ("a.json", json.dumps(NOTES, indent=2).encode()),
        ("a.csv", "".join(["Text;n\n", *(f"{note['text']};1\n" for note in NOTES)]).encode()),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.jsonl.bz2", bz2.compress(LINES.encode(), 1)),
        ("a.jsonl.xz", lzma.compress(LINES.encode())),
        ("a.jsonl.zst", pa.compress(LINES.encode(), "zstd", asbytes=True)),
    ],
    ids=range(11),
)
def test_every_way_to_save_a_file_gives_the_same_tokens(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    run, dataset = prepared(tmp_path / name)
    whole = [[BEGIN, *note["text"].encode(), END] for note in NOTES]
    assert sorted(all_pieces(run, dataset).values()) == sorted((t[:-1], t[1:]) for t in whole)
    assert [dataset.source_rows(split) for split in ("train", "validation", "test")] == [43, 11, 6]


@pytest.mark.parametrize(
    ("record", "changes", "learnt"),
    [
        ({"prompt": "Hi", "completion": "yes"}, (), "yes$"),
        ({"instruction": "Add", "input": "1 2", "output": 3}, (), "3$"),
        ({"Q": "Hi", "A": "yes", "text": "no"}, ("data.text=q", "data.label=a"), "yes$"),
        ({"question": "Hi", "answer": "yes", "context": float("nan")}, (), "yes$"),
        ({"body": "all of it"}, ("data.text=body",), "all of it$"),
        (
            {
                "messages": [
                    {"role": "system", "content": "Be brief"},
                    {"role": "user", "content": "one"},
                    {"role": "assistant", "content": "one"},
                    {"role": "user", "content": "more"},
                    {"role": "assistant", "content": [{"type": "text", "text": "two"}]},
                ]
            },
            (),
            "one$\ntwo$\n",
        ),
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
            (),
            "b$\n",
        ),
    ],
)
def test_only_responses_and_their_ends_are_learnt(tmp_path, record, changes, learnt):
    write_jsonl(tmp_path / "data/train.jsonl", [dict.fromkeys(("text", "body", "q", "a"), "other")])
    write_jsonl(tmp_path / "data/test.jsonl", [record])
    run, dataset = prepared(tmp_path / "data", "data.length=128", *changes)
    tokens, targets = piece = pieces_of(run, dataset, "test")["test.jsonl:1"]
    assert learnt_text(piece) == learnt
    assert all(target in (-1, after) for target, after in zip(targets, tokens[1:], strict=False))


def test_a_template_that_rewrites_messages_still_shows_where_they_are():
    template = (
        "{% for m in messages %}<{{ m.role }}>"
        "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
        "{{ m.content.split('</think>')[-1] | trim }}</>"
        "{% endfor %}"
    )
    said = ["hi", "<think>hm</think> hello ", "hi", "hi"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(said)]
    messages = Document("", Key(), messages=tuple(messages))
    text, spans = Chat({"chat_template": template}).write(messages)
    assert [text[start:stop] for start, stop, *_ in spans] == ["hello", "hi"]
    assert spans[1][1] == len(text) - len("</>")
    prompting = Chat({"chat_template": template + "{{ '<assistant>' if add_generation_prompt }}"})
    assert text[slice(*prompting.write(messages)[1][1][:2])] == "<think></think>hi"


@pytest.mark.parametrize(
    ("record", "read"),
    [
        ({"prompt": "a", "completion": "b"}, "ab"),
        ({"instruction": "a", "context": "c", "response": "b"}, "a\n\nc\nb"),
        ({"system_prompt": "s", "question": "a", "response": "b"}, "s\n\na\nb"),
        (
            {"system": "s", "messages": [{"from": "chatgpt", "value": "b"}]},
            "system: s\nassistant: b",
        ),
    ],
)
def test_nothing_that_a_response_rests_on_is_left_out(tmp_path, record, read):
    write_jsonl(tmp_path / "data/train.jsonl", [dict.fromkeys(("text", "body", "q", "a"), "other")])
    write_jsonl(tmp_path / "data/test.jsonl", [record])
    tokens, _ = pieces_of(*prepared(tmp_path / "data", "data.validation_share=0"), "test")[
        "test.jsonl:1"
    ]
    assert bytes(token for token in tokens if token < BEGIN).decode() == read


@given(st.lists(st.integers(2, 70), min_size=1, max_size=200), st.integers(2, 40))
def test_packing_keeps_every_pair_of_neighbours_once_and_adds_none(sizes, length):
    packer, rows, expected = (
        Packer("train", Schema(inputs={"text": Column(kind="tokens", shape=(3, length))})),
        [],
        [],
    )
    for number, size in enumerate(sizes):
        ids = 100 * number + np.arange(size)
        document, tokens = Document(str(number), Key(), "x"), Tokens(ids, np.ones(size, "f4"))
        rows += packer.add(document, of_next_tokens(document, tokens, length, 3))
        expected += ids[:-1].tolist()
    planes = np.stack([row.inputs["text"] for row in [*rows, *packer.finish()]])
    tokens, targets, segments = planes.swapaxes(0, 1)
    assert sorted(tokens[segments > 0]) == expected
    assert (targets == np.where(segments > 0, tokens + 1, -1)).all()
    same = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    assert (tokens[:, 1:] == tokens[:, :-1] + 1)[same].all()


def test_packed_rows_are_nearly_full(tmp_path):
    _, dataset = prepared(write_jsonl(tmp_path / "a.jsonl", sums(2000)), "data.length=256")
    assert dataset.counts["train"]["tokens"] / (256 * dataset.rows("train")) > 0.95


def test_one_text_file_fills_every_split_and_loses_no_byte(tmp_path):
    text = "".join(f"line {number}\n" for number in range(20_000))
    (tmp_path / "book").write_text(text.replace("\n", "\r\n"))
    run, dataset = prepared(tmp_path / "book", "data.length=512")

    def place(name):
        line, _, piece = name.removeprefix("book:").partition("#")
        return int(line), int(piece or 1)

    pieces = all_pieces(run, dataset)
    assert "".join(learnt_text(pieces[name]) for name in sorted(pieces, key=place)) == text + "$"
    assert len(dataset.splits) == 3


def test_a_large_file_is_cut_into_parts_that_an_append_reuses(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "whole/a.jsonl", sums(400))
    expected = all_pieces(*prepared(source))
    monkeypatch.setattr(file_parts, "PART_BYTES", 4096)
    source = write_jsonl(tmp_path / "a.jsonl", sums(400))
    run, before = prepared(source)
    assert all_pieces(run, before) == expected and len(before.splits["train"]) > 3
    _, after = prepared(write_jsonl(source, sums(410)))
    assert after.splits["train"][:-1] == before.splits["train"][:-1]


@pytest.mark.parametrize(
    ("files", "changes", "tested"),
    [
        ("Train/a.jsonl test/b.jsonl README.md", (), "test/b.jsonl"),
        ("wiki.train.jsonl wiki.test-01.jsonl", (), "wiki.test-01.jsonl"),
        ("data/train-0.jsonl data/test-0.jsonl README.md", (), "data/test-0.jsonl"),
        ("data.jsonl test.jsonl", (), "test.jsonl"),
        ("a.jsonl b.jsonl c.jsonl", ("data.splits.test=b",), "b.jsonl"),
    ],
)
def test_names_give_the_splits(tmp_path, files, changes, tested):
    for name in files.split():
        write_jsonl(tmp_path / "data" / name, [{"text": f"{name} {n}"} for n in range(60)])
    run, dataset = prepared(tmp_path / "data", *changes)
    assert set(pieces_of(run, dataset, "test")) == {f"{tested}:{n}" for n in range(1, 61)}
    assert not any(name.startswith((tested, "READ")) for name in pieces_of(run, dataset, "train"))


def test_bad_rows_are_named_and_long_responses_counted(tmp_path, capsys):
    bad = {
        '{"text": "cut': "not JSON",
        "[1]": "not a JSON object",
        '{"title": "x"}': "only title",
        '{"text": " "}': "empty",
        '{"text": "\\ud800"}': "surrogate",
        '{"text": {"a": 1}}': "other than text",
        '{"a": ' + "[" * 100_000: "nested",
        '{"messages": [{"role": "user", "content": "x"}]}': "no response",
        json.dumps({"prompt": "x" * 40, "response": "y"}): "raise data.length",
    }
    long = json.dumps({"prompt": "x", "response": "y" * 40})
    (tmp_path / "a.jsonl").write_text(LINES + "\n".join([*bad, long]))
    with pytest.raises(InputError, match=r"9 of 70 rows cannot be used(.|\n)*a\.jsonl:61: "):
        prepared(tmp_path / "a.jsonl")
    run, _ = prepared(tmp_path / "a.jsonl", "data.max_rejected_share=0.2")
    said = capsys.readouterr().err
    for number, reason in enumerate(bad.values(), 61):
        assert reason in next(line for line in said.splitlines() if f"a.jsonl:{number}:" in line)
    assert "1 responses do not fit" in said and sum(prepare(run).rows.values()) == 70


@pytest.mark.parametrize(
    ("name", "content", "changes", "message"),
    [
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-30], (), "cut short or damaged"),
        ("a.jsonl", b'{"body": "x"}\n' * 5000, (), "1,000 rows .*\n.* only body"),
        ("a.json", json.dumps(NOTES).encode()[:-9], (), "JSON is damaged at row 60"),
        ("a.txt", "Добрый день, господин. ".encode("cp1251") * 9, (), "save it as UTF-8"),
        ("a.jsonl", b'{"prompt": "a", "output": "b", "history": [1]}', (), "holds history"),
        ("a.jsonl", b'{"messages": "[]"}', (), "one string"),
        ("a.png", b"x", (), "no data in"),
        ("a.txt", b"x", ("data.tokenizer=/missing",), "no tokenizer.json"),
        ("a.txt", b"x", ("task=classify",), "decoder cannot do classify"),
        ("a.txt", b"x", ("model.lora.rank=4",), "model.init_from"),
        ("a.txt", b"x", ("train.accumulation=3",), "does not divide the 16 rows"),
        ("a.txt", b"x", ("train.profile=9-3",), "such as 10-12"),
        ("a.jsonl", LINES.encode(), ("model.options.vocabulary=100",), "has 258 tokens"),
    ],
    ids=range(13),
)
def test_mistakes_are_named_before_training(tmp_path, name, content, changes, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        prepared(tmp_path / name, *changes)

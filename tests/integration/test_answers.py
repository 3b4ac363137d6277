"""`evaluate.metrics`: generated answers are scored, before and after, and can decide promotion."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuflow
from support.chats import ANSWER, ASKED, write_tokenizer
from support.language import DECODER, write_jsonl
from support.runs import settings_for, whole_run
from tpuflow.core import user_code
from tpuflow.core.layout import Layout
from tpuflow.data.text.chat_tokenizer import ChatTokenizer
from tpuflow.data.text.tokenizer_files import store_tokenizer
from tpuflow.models.answer_metrics import METRICS

SENTENCES = st.lists(
    st.sampled_from(["the", "The", "cat,", "sat", "on", "a_mat", "42.", "\n"])
).map(" ".join)
OWN = """
def as_long(answer, reference, prompt):
    return len(answer) == len(reference) and "user" in prompt
"""


@pytest.fixture(scope="module")
def measure(tmp_path_factory):
    layout = Layout(str(tmp_path_factory.mktemp("bytes")))
    tokenizer = ChatTokenizer(layout, store_tokenizer("bytes", layout))
    return lambda name, *texts: METRICS[name](
        *(tokenizer.said(list(it.encode())) for it in texts), ""
    )


@pytest.mark.full
@given(SENTENCES, SENTENCES)
def test_rouge_is_that_of_googles_package(measure, answer, reference):
    from rouge_score import rouge_scorer

    for name, score in (
        rouge_scorer.RougeScorer(["rouge1", "rouge2", "rougeL"]).score(reference, answer).items()
    ):
        assert measure(name, answer, reference) == pytest.approx(score.fmeasure)


@pytest.mark.parametrize(
    ("name", "answer", "reference", "value"),
    [
        ("exact_match", "<think>3?</think>\n 4\n", "<think>2 + 2</think>4", 1),
        ("exact_match", "Four", "four", 0),
        ("valid_json", '<think>hm</think>{"a": [1]}', "", 1),
        ("valid_json", '{"a": NaN}', "", 0),
        ("valid_json", '{"a": 1} Done.', "", 0),
        ("rouge1", "Ещё раз", "ещё", 2 / 3),
        ("rougeL", "東京です", "京都です", 3 / 4),
        (
            "tool_call",
            'So: {"arguments":{"b":2,"a":1},"name":"f"}',
            '{"name": "f", "arguments": {"a": 1, "b": 2}}',
            1,
        ),
        (
            "tool_call",
            '{"name": "f", "arguments": {"a": "1"}}',
            '{"name": "f", "arguments": {"a": 1}}',
            0,
        ),
    ],
)
def test_what_counts_as_right(measure, name, answer, reference, value):
    assert measure(name, answer, reference) == pytest.approx(value)


@pytest.mark.parametrize(
    "changes",
    [
        (),
        pytest.param(("accelerator=cpu-2x2",), marks=[pytest.mark.full, pytest.mark.long]),
        pytest.param(
            ("model={name: t5, options: {width: 32, depth: 1}}", "train.steps=60"),
            marks=pytest.mark.full,
        ),
    ],
    ids=["decoder", "two hosts", "t5"],
)
def test_the_metrics_are_those_of_the_stored_models_own_answers(tmp_path, monkeypatch, changes):
    (tmp_path / "own_metric.py").write_text(OWN)
    monkeypatch.setenv(user_code.CODE_PATH_VARIABLE, str(tmp_path))
    write_tokenizer(tmp_path / "tokens")
    # One answer in four cannot be known.
    answers = ["[1]", "[1]", "[1]", "<b>no"]
    chats = [
        {
            "messages": [
                ASKED | {"content": f"user {n * 7919 % 1000}"},
                ANSWER | {"content": answers[hash(n * 0.37) % 4]},
            ]
        }
        for n in range(270)
    ]
    write_jsonl(tmp_path / "data/train.jsonl", chats[:200])
    write_jsonl(tmp_path / "data/test.jsonl", tested := chats[200:])
    changes = (
        *(
            *DECODER,
            f"data.tokenizer={tmp_path}/tokens",
            "train.learning_rate=0.02",
            "train.steps=30",
        ),
        *("evaluate.metrics=[valid_json, own_metric:as_long]", "promote.metric=exact_match"),
        *("checkpoint.every_steps=30", "predict.max_new_tokens=8", *changes),
    )
    summary = whole_run(settings_for(tmp_path / "data", tmp_path / "storage", *changes))
    found = tpuflow.load_model(summary.model, {"predict.max_new_tokens": 8}).predict(tested)
    pairs = list(zip(*found.select(["prediction", "label"]).to_pydict().values(), strict=True))
    right = sum(one == other for one, other in pairs) / 70
    assert 0.5 < right < 1 and summary.baseline["exact_match"] == 0
    assert summary.metrics["exact_match"] == pytest.approx(right)
    assert summary.metrics["as_long"] == pytest.approx(sum(len(a) == len(b) for a, b in pairs) / 70)
    assert summary.metrics["valid_json"] == pytest.approx(sum(a == "[1]" for a, _ in pairs) / 70)
    assert summary.promoted and summary.reason.startswith("exact_match")
    [validated, *_] = Path(summary.report).with_name("validation.jsonl").read_text().splitlines()
    assert "exact_match" in json.loads(validated)
    assert len(summary.answers) == 12
    for it in summary.answers:
        assert (it.answer, it.reference) == pairs[int(it.id.partition(":")[2]) - 1]
        assert it.before not in (None, it.answer)
    page = Path(summary.report).read_text()
    assert "Validation exact_match" in page and "<mark>[1]" in page and "<b>no" not in page

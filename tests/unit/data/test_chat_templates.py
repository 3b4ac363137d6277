"""Real chat templates give the tokens of `apply_chat_template`, and the masks of TRL."""

import functools
import importlib.util
import json
import re
import tempfile
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from tpuflow.config import hub
from tpuflow.config.settings import DataSettings
from tpuflow.core.layout import Layout
from tpuflow.core.schema import Preprocessing, Schema
from tpuflow.data.text.chat_tokenizer import ChatTokenizer
from tpuflow.data.text.documents import document_of
from tpuflow.data.text.tokenizer_files import store_tokenizer

pytestmark = pytest.mark.full
# What each has a place for. TRL keeps each as published, and again with the learnt spans tagged.
TEMPLATES = {
    "smollm2": "",
    "llama3": "",
    "gemma3": "",
    "phi3_5": "",
    "phi4": "",
    "cohere2": "",
    "mistral": "",
    "llama3_1": "call",
    "qwen2_5": "call calls",
    "qwen3_instruct_2507": "call calls",
    "qwen3_coder": "call calls",
    "qwen3": "call calls reasoning",
    "gptoss": "call reasoning",
    "minicpm5": "call calls reasoning",
}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
TOOLS = [
    {"type": "function", "function": {"name": "sky", "description": "Looks.", "parameters": CITY}}
]
WORDS = st.sampled_from(
    ["yes", "Zoë", "42", "日本", '"so"', "{{ x }}", "a\nb", "assistant", "<b>", "🙂"]
)
TEXTS = st.lists(WORDS, min_size=1, max_size=4).map(" ".join)


def source_of(name):
    [folder] = importlib.util.find_spec("trl").submodule_search_locations
    return Path(folder, "chat_templates", f"{name}.jinja").read_text()


@functools.cache
def tokenizers_for(name):
    """SmolLM2's merges, with the template's own special tokens."""
    import transformers

    source, folder = source_of(name), Path((kept := tempfile.TemporaryDirectory()).name)
    described = hub.describe("", "hf:HuggingFaceTB/SmolLM2-135M-Instruct")[0]
    inner = tokenizers.Tokenizer.from_file(f"{described}/tokenizer.json")
    inner.add_special_tokens(
        ["<s>", "</s>", *re.findall(r"<\|\w+\|>|<\w+_of_\w+>|\[/?INST]", source)]
    )
    inner.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    (folder / "template.jinja").write_text(source)
    layout = Layout(str(folder / "storage"))
    ours = ChatTokenizer(
        layout, store_tokenizer(str(folder), layout, str(folder / "template.jinja"))
    )
    kept.cleanup()
    return ours, transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def theirs(name, template, row, **options):
    messages = [
        {
            "thinking" if (name, key) == ("gptoss", "reasoning_content") else key: it[key]
            for key in it
        }
        for it in row["messages"]
    ]
    source = source_of(template).replace('strftime_now("%Y-%m-%d")', '"2024-07-26"')
    return tokenizers_for(name)[1].apply_chat_template(
        messages, row.get("tools"), chat_template=source, return_dict=True, **options
    )


@st.composite
def conversations(draw, places):
    def answer(**more):
        thinks = "reasoning" in places and draw(st.booleans())
        return {"role": "assistant", **more} | (
            {"reasoning_content": draw(TEXTS)} if thinks else {}
        )

    has_tools = "call" in places and draw(st.booleans())
    messages = [{"role": "system", "content": draw(TEXTS)}] * draw(st.booleans())
    for _ in range(draw(st.integers(1, 3))):
        messages.append({"role": "user", "content": draw(TEXTS)})
        cities = draw(st.lists(TEXTS, max_size=has_tools * (1 + ("calls" in places))))
        calls = [
            {"type": "function", "function": {"name": "sky", "arguments": {"city": city}}}
            for city in cities
        ]
        messages += [answer(content="", tool_calls=calls)] if calls else []
        messages += [{"role": "tool", "content": draw(TEXTS)} for _ in calls]
        messages.append(answer(content=draw(TEXTS)))
    return {"messages": messages} | ({"tools": TOOLS} if has_tools else {})


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_conversations_have_their_tokens_and_masks(name):
    compared = []

    @settings(max_examples=25)
    @given(conversations(TEMPLATES[name].split()))
    def check(row):
        document = document_of(json.loads(json.dumps(row)), "", DataSettings())
        trl = theirs(name, f"{name}_training", row, return_assistant_tokens_mask=True)
        for template in (f"{name}_training", name):
            ours = tokenizers_for(template)[0].dialogue(document)
            assert ours.ids.tolist() == theirs(name, template, row)["input_ids"]
            # TRL's copy of some writes earlier turns otherwise, and so has no mask for these.
            if ours.ids.tolist() == trl["input_ids"]:
                assert ours.weights.tolist() == trl["assistant_masks"]
                compared.append(template)

    check()
    assert compared.count(f"{name}_training") >= 25 and name in compared


def test_an_earlier_turn_is_learnt_as_the_template_rewrites_it():
    turns = [
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": "a", "reasoning_content": "hm"},
    ]
    tokenizer = tokenizers_for("qwen3")[0]
    found = tokenizer.dialogue(document_of({"messages": turns * 2}, "", DataSettings()))
    learnt = tokenizer.spelled(found.ids[found.weights > 0].tolist())
    assert learnt == "a<|im_end|>\n<think>\nhm\n</think>\n\na<|im_end|>\n"


@pytest.mark.parametrize("name", [name for name, places in TEMPLATES.items() if "call" in places])
def test_a_call_is_told_from_the_words_around_it(name):
    from tpuflow.models.answer_metrics import tool_call

    tokenizer = tokenizers_for(name)[0]

    def said(city, content=""):
        call = {"tool_calls": [{"name": "sky", "arguments": {"city": city}}]} if city else {}
        turns = [
            {"role": "user", "content": "q"},
            {"role": "assistant", "content": content, **call},
        ]
        found = tokenizer.dialogue(document_of({"messages": turns}, "", DataSettings()))
        return tokenizer.said(found.ids[found.weights > 0].tolist())

    oslo, preamble = said("Oslo"), "One moment." * ("calls" in TEMPLATES[name])
    others = said("Oslo", preamble), said("Rome"), said("", "Oslo")
    assert [tool_call(it, oslo, "") for it in others] == [1, 0, 0]
    assert tool_call(oslo, said("", "No need."), "") is None


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("gptoss", {"<|return|>", "<|call|>"}),
        ("glm4moe_training", {"<|user|>", "<|observation|>"}),
        ("phi3_5", {"<|end|>"}),
    ],
)
def test_a_model_stops_after_an_answer_or_a_call_and_not_after_its_reasoning(name, ends):
    tokenizer = tokenizers_for(name)[0]
    found = tokenizer.end_tokens(Preprocessing(row=Schema(inputs={}), classes=()))
    assert set(map(tokenizer.name_of, found)) == {*ends, "</s>"}

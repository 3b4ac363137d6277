"""The generation engine against the same model reading everything again for each token."""

import functools
import json

import jax
import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.language import generator_for, logits_of, network_for
from tpuflow.config.settings import PredictSettings
from tpuflow.core.errors import InputError
from tpuflow.inference.generation import generator as generating
from tpuflow.inference.generation.pages import Pages
from tpuflow.inference.generation.sampling import Rules, sample
from tpuflow.inference.generation.sequences import Request
from tpuflow.parallel.kernels import KERNELS, Kernels
from tpuflow.parallel.paged_attention import ON_CHIPS

MODEL = ("model.options.no_rope_every=2", "model.options.window=70")
DRAW = np.random.default_rng(0)
PREFIX = DRAW.integers(97, 123, 41).tolist()
PROMPTS = [PREFIX + DRAW.integers(0, 256, n).tolist() for n in (0, 1, 7, 8, 23, 24, 50, 90)]
PROMPTS += [[5], [5, 6], PREFIX[:8], PREFIX[:9], *DRAW.integers(0, 256, (8, 12)).tolist()]


@functools.cache
def model():
    network, _ = network_for(*MODEL)
    made = jax.jit(lambda: network.initial_weights(0))()
    return network, {
        name: np.asarray(it) * (8 if "norm" not in name else 1) for name, it in made.items()
    }


@functools.cache
def engine(*changes):
    return generator_for(model()[1], *MODEL, *changes)


def asked(prompts=PROMPTS, **options):
    """Their answers differ in length."""
    return [
        Request(
            prompt,
            np.array([at, 1], np.uint32),
            PredictSettings(**{"max_new_tokens": 1 + at * 7 % 30} | options),
        )
        for at, prompt in enumerate(prompts)
    ]


def answers(made, requests):
    generator, weights = made
    groups = generator.generate(weights, [requests[:9], [], requests[9:]], lambda _: None)
    return [it for group in groups for samples in group for it in samples]


def read_again(sequences):
    """The logits at each new token, from a pass with no cache."""
    tokens = np.zeros(
        (len(sequences), 192 * -(-max(it.length for it in sequences) // 192)), np.int32
    )
    for row, it in zip(tokens, sequences, strict=True):
        row[: it.length] = it.request.prompt + it.new
    logits = logits_of(*model(), tokens)[..., :258]
    return [
        row[len(it.request.prompt) - 1 : it.length - 1]
        for row, it in zip(logits, sequences, strict=True)
    ]


def assert_greedy(sequences):
    assert len(sequences) == len(PROMPTS) and len({it for s in sequences for it in s.new}) > 30
    for it, logits in zip(sequences, read_again(sequences), strict=True):
        assert it.new == logits.argmax(-1).tolist()
        np.testing.assert_allclose(it.logprobs, jax.nn.log_softmax(logits).max(-1), atol=1e-4)
        assert it.finish == ("stop" if it.new[-1] == 257 else "length")
        assert it.finish == "stop" or not it.steps_left


def test_slots_are_refilled_and_a_prefix_is_read_once():
    assert_greedy(answers(made := engine("predict.batch_size=4"), asked()))
    counts = made[0].counts
    assert counts["tokens"] > 0.85 * counts["slots"]
    assert counts["shared_tokens"] == 7 * 40 + 8


@pytest.mark.full
def test_with_little_room_rows_give_way_and_end_the_same(monkeypatch):
    page = 8 * 2 * 2 * 2 * 8 * 4
    monkeypatch.setattr(generating.layout, "cache_room", lambda *_: 22.5 * page)
    assert_greedy(answers(made := engine.__wrapped__(), asked(max_new_tokens=30)))
    assert made[0].counts["preempted"]
    with pytest.raises(InputError, match="room for 168 tokens of KV cache"):
        answers(made, asked(max_new_tokens=40))


@pytest.mark.full
@pytest.mark.parametrize("mesh", ["{data: 2, tensor: 4}", "{data: 2, fsdp: 2, tensor: 2}"])
def test_replicas_and_split_layers_give_the_same_tokens_and_draws(mesh, monkeypatch):
    monkeypatch.setattr(generating, "REPLICA_TOKENS", 1)
    made = engine("accelerator=cpu-8", f"train.mesh={mesh}", "predict.batch_size=8")
    assert_greedy(answers(made, asked()))
    assert all(made[0]._replica(n).runner.counts["tokens"] for n in (0, 1))
    drawn = asked(temperature=1.5, top_k=20, top_p=0.9, samples=2)
    ours, alone = (
        [it.new for it in answers(m, drawn)] for m in (made, engine("predict.batch_size=4"))
    )
    assert ours == alone and ours[::2] != ours[1::2]


@pytest.mark.full
def test_the_pages_and_blocks_of_a_chip_give_the_same(monkeypatch):
    monkeypatch.setitem(KERNELS, "one cpu", Kernels(paging=ON_CHIPS))
    prompts = [PREFIX * (at % 4 * 4) + prompt for at, prompt in enumerate(PROMPTS)]
    assert_greedy(answers(made := engine.__wrapped__(), asked(prompts)))
    assert made[0].counts["shared_tokens"] % 64 == 0 < made[0].counts["shared_tokens"]


def test_each_row_keeps_to_its_own_options():
    made, schema = engine("predict.batch_size=4"), {"enum": [{"a": None}, [1, "é"]]}
    [plain] = answers(made, asked(PROMPTS[:1], max_new_tokens=29))
    said = bytes(it if it < 128 else 0 for it in plain.new).decode()
    stop = next(said[at : at + 2] for at in range(3, 28) if "\0" not in said[at : at + 2])
    each = [{"stop": [stop]}, {"repetition_penalty": 3}, {"logprobs": 3}, {"json_schema": schema}]
    requests = [asked(PROMPTS[:1], max_new_tokens=29, **it)[0] for it in each]
    stopped, penalised, rated, held = found = answers(made, requests)
    logits = read_again(found)
    assert stopped.new == plain.new[: said.index(stop) + 2] and stopped.finish == "stop"
    for at, row in enumerate(logits[1].copy()):
        met = [*{*PROMPTS[0], *penalised.new[:at]}]
        row[met] *= np.where(row[met] > 0, 1 / 3, 3)
        assert penalised.new[at] == row.argmax()
    assert penalised.new != plain.new == rated.new
    assert [tokens for tokens, _ in rated.likeliest] == np.argsort(-logits[2])[:, :3].tolist()
    jsonschema.validate(json.loads(bytes(held.new[:-1])), schema)


@pytest.mark.full
def test_a_row_of_nan_spoils_no_row_that_gets_its_pages():
    weights = model()[1] | {"embed": model()[1]["embed"].copy(), "head": model()[1]["embed"]}
    weights["embed"][255] = np.nan
    made = generator_for(weights, *MODEL, "model.options.tied=false", "predict.batch_size=1")
    spoilt, after = answers(made, asked([[255] * 7, [5]], max_new_tokens=3))
    assert "NaN" in spoilt.error and not after.error
    assert after.new == read_again([after])[0].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("option", "shares"),
    [({"top_p": 0.7}, [0.625, 0, 0.375, 0]), ({"top_k": 3}, np.array([10, 0, 6, 3]) / 19)],
)
def test_draws_follow_the_temperature_and_the_cut(option, shares):
    logits = np.tile(2 * np.log([0.5, 0.05, 0.3, 0.15]), (4000, 1))
    rows = {name: np.full(4000, it) for name, it in (option | {"temperature": 2.0}).items()}
    rows |= {"key": np.ones((4000, 2), np.uint32), "step": np.arange(4000)}
    picked = jax.jit(lambda *given: sample(*given, Rules((), 4), 0))(logits, rows)["token"]
    np.testing.assert_allclose(np.bincount(picked, minlength=4) / 4000, shares, atol=0.02)


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9) | st.integers(0), max_size=60))
def test_a_shared_page_always_holds_the_same_prefix(events):
    pages, tables, held = Pages(12, 2), [], {}
    for event in events:
        if isinstance(event, int):
            if tables:
                pages.release(tables.pop(event % len(tables)))
        elif found := pages.for_prompt(event, 0):
            table, shared = found
            prefixes = [event[: 2 * at + 2] for at in range(len(table))]
            assert [held[page] for page in table[:shared]] == prefixes[:shared]
            assert not {*table[shared:]} & {0, *(page for it in tables for page in it)}
            held |= dict(zip(table[shared:], prefixes[shared:], strict=True))
            tables.append(table)
        assert pages.free == 11 - len({page for it in tables for page in it})

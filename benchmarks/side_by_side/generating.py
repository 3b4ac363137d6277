"""Greedy answers from SmolLM2-135M in float32, to chats whose answers differ widely in length."""

import itertools
import json
import random
import re
import shutil
from collections.abc import Iterator

import programs
import pyarrow.parquet as pq
from figures import Bench, Figure

MODEL, CHATS, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 192, 256
STORY_EVERY = 8
COUNTRIES = "France Japan Peru Kenya Norway Egypt Canada India Spain Chile Italy Cuba"
THINGS = "fox robot sailor dragon baker violin lighthouse owl train garden kite island"


def measure(bench: Bench) -> Iterator[Figure]:
    source = bench.folder / "chats.jsonl"
    lines = (json.dumps({"messages": [{"role": "user", "content": it}]}) for it in questions())
    source.write_text("\n".join(lines) + "\n")
    predict = {"source": str(source), "model": f"hf:{MODEL}", "max_new_tokens": NEW_TOKENS}
    peers = {"generate.py": "transformers"}
    peers |= {"llama_server.py": "llama.cpp"} if shutil.which("llama-server") else {}
    rounds = [_round(bench, number, predict, list(peers)) for number in range(bench.rounds)]
    ours, useful = ([it[0][name] for it in rounds] for name in ("rate", "useful"))
    name = "Generated tokens/s, over the whole command"
    for at, peer in enumerate(peers.values(), 1):
        whole, alone, same = ([it[at][key] for it in rounds] for key in ("rate", "alone", "same"))
        yield Figure(name, f"A script with {peer}", ours, whole)
        yield Figure(name, f"Generating alone, in {peer}", ours, alone, "≥ 2" * (at == 1))
        every = [CHATS] * bench.rounds
        yield Figure(f"Chats with the tokens of {peer}", "Of all", same, every, kind="result")
    every = [100] * bench.rounds
    yield Figure("Decode slots that do useful work, %", "Of all", useful, every, "≥ 0.85", "result")


def _round(bench: Bench, number: int, predict: dict, scripts: list[str]) -> list[dict[str, float]]:
    config = programs.settings_file(bench.folder / str(number), {"predict": predict})
    ran = programs.run(config, "--pipeline", "predict")
    found = pq.read_table(ran.result["predictions"])["token_ids"].to_pylist()
    [useful] = re.findall(r"([\d.]+)% of the decode slots", ran.log)
    figures = [{"rate": sum(map(len, found)) / ran.seconds, "useful": float(useful)}]
    for script in scripts:
        peer = programs.peer(
            script, MODEL, predict["source"], NEW_TOKENS, python=bench.torch_python
        )
        tokens = sum(map(len, peer["tokens"]))
        same = sum(one == other for one, other in zip(found, peer["tokens"], strict=True))
        figures.append(
            {"rate": tokens / peer["seconds"], "alone": tokens / peer["generating"], "same": same}
        )
    return figures


def questions() -> Iterator[str]:
    """No two are the same, and they come in no order."""
    countries, things, draw = COUNTRIES.split(), THINGS.split(), random.Random(0)
    pairs = draw.sample(list(itertools.permutations(things, 2)), CHATS // STORY_EVERY)
    stories = [f"Write a long story about a {one} and a {other}." for one, other in pairs]
    short = [f"What is {a} plus {b}?" for a in range(2, 12) for b in range(2, 12)]
    for fact in ("capital", "currency", "main language", "largest city"):
        short += [f"What is the {fact} of {country}? Answer briefly." for country in countries]
    for form in ("Translate '{}' into French.", "What is the plural of '{}'?"):
        short += map(form.format, things)
    chosen = stories + draw.sample(short, CHATS - len(stories))
    yield from draw.sample(chosen, CHATS)

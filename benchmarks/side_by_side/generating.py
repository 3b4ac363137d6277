"""Greedy text from SmolLM2-135M in float32, from a file of prompts of mixed length."""

import json
import pydoc_data.topics
import random
from collections.abc import Iterator

import programs
import pyarrow.parquet as pq
from figures import Bench, Figure

MODEL, PROMPTS, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, 64
FEWEST_WORDS, MOST_WORDS = 4, 160


def measure(bench: Bench) -> Iterator[Figure]:
    source = bench.folder / "prompts.jsonl"
    source.write_text("".join(json.dumps({"text": text}) + "\n" for text in prompts()))
    predict = {"source": str(source), "model": f"hf:{MODEL}", "max_new_tokens": NEW_TOKENS}
    ours, theirs, alone, same = [], [], [], []
    for number in range(bench.rounds):
        config = programs.settings_file(bench.folder / str(number), {"predict": predict})
        ran = programs.run(config, "--pipeline", "predict")
        found = pq.read_table(ran.result["predictions"])["token_ids"].to_pylist()
        peer = programs.peer("generate.py", MODEL, source, NEW_TOKENS, python=bench.torch_python)
        ours.append(sum(map(len, found)) / ran.seconds)
        theirs.append(sum(map(len, peer["tokens"])) / peer["seconds"])
        alone.append(sum(map(len, peer["tokens"])) / peer["generating"])
        same.append(sum(one == other for one, other in zip(found, peer["tokens"], strict=True)))
    name = "Generated tokens/s, over the whole command"
    yield Figure(name, "A script with transformers", ours, theirs, "≥ 1.5")
    yield Figure(name, "Its calls of generate alone", ours, alone)
    everything = [PROMPTS] * bench.rounds
    yield Figure("Prompts that get the same tokens", "Of all", same, everything, kind="result")


def prompts() -> Iterator[str]:
    """Passages of Python's own reference. There are as many of 4 to 8 words as of 80 to 160."""
    words = [w for w in " ".join(pydoc_data.topics.topics.values()).split() if w.isalpha()]
    draw = random.Random(0)
    for _ in range(PROMPTS):
        count = round(FEWEST_WORDS * (MOST_WORDS / FEWEST_WORDS) ** draw.random())
        start = draw.randrange(len(words) - count)
        yield " ".join(words[start : start + count])

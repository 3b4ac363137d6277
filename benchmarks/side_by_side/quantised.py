"""int8 beside bfloat16: the loss after training, and that of SmolLM2-135M with int8 weights."""

import json
import pydoc_data.topics
from collections.abc import Iterator

import generating
import numpy as np
import programs
import pyarrow.parquet as pq
from figures import Bench, Figure

STEPS, SCORED = 300, 48


def measure(bench: Bench) -> Iterator[Figure]:
    passages = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    lines = [
        json.dumps({"text": text}) + "\n" for text in dict.fromkeys(passages) if len(text) > 99
    ]
    (source := bench.folder / "all.jsonl").write_text("".join(lines))
    (few := bench.folder / "few.jsonl").write_text("".join(lines[:SCORED]))
    document = {
        "data": {"source": str(source), "length": 128, "validation_share": 0},
        "model": {"name": "decoder"},
        "train": {"steps": STEPS, "batch_size": 8, "learning_rate": 3e-3, "precision": "bfloat16"},
        "checkpoint": {"every_steps": STEPS},
    }
    config = programs.settings_file(bench.folder, document)

    def trained(how: str, seed: int) -> float:
        changes = "--set", f"train.quantize={how}", "--set", f"train.seed={seed}"
        return programs.run(config, *changes).result["metrics"]["loss"]

    def scored(how: str) -> float:
        predict = {"source": str(few), "model": f"hf:{generating.MODEL}", "output": "score"}
        own = {"train": {"precision": "bfloat16", "batch_size": 4}, "data": {"length": 256}}
        config = programs.settings_file(
            bench.folder, own | {"predict": predict | {"quantize": how}}
        )
        table = pq.read_table(programs.run(config, "--pipeline", "predict").result["predictions"])
        return float(np.average(table["prediction"], weights=table["tokens"]))

    losses = [[trained(how, seed) for seed in range(bench.rounds)] for how in ("int8", "none")]
    yield Figure("Test loss after int8 training", "bfloat16", *losses, kind="result")
    name = "SmolLM2's loss with int8 weights"
    yield Figure(name, "bfloat16", [scored("int8")], [scored("none")], kind="result")
    yield Figure("Cycles with int8", "bfloat16", kind="compiler", missing="nothing sums cycles yet")

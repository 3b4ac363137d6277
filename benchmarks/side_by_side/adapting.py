"""LoRA of rank 8 on every projection of SmolLM2-135M, computing in float32."""

import itertools
import statistics
from collections.abc import Iterator

import programs
from figures import Bench, Figure

MODEL, RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
ROWS, LENGTH, STEPS, WARM_UP = 4, 256, 12, 3


def measure(bench: Bench) -> Iterator[Figure]:
    document = {
        "data": {"source": "synthetic", "length": LENGTH},
        "model": {"init_from": f"hf:{MODEL}", "lora": {"rank": RANK}},
        "train": {"steps": STEPS, "batch_size": ROWS, "log_every": 1},
    }
    config, ours, theirs = programs.settings_file(bench.folder, document), [], []
    for number in range(bench.rounds):
        run = bench.folder / f"storage/runs/{number}"
        saved = run / f"checkpoints/{STEPS}/manifest.json"
        programs.run(config, "--run-id", run.name, until=saved.exists)
        ours.append(_speed(programs.step_ends(run)[:-2]))  # the last two are read together
        peer = programs.peer(
            "peft_loop.py",
            MODEL,
            RANK,
            ROWS,
            LENGTH,
            STEPS - 2,
            python=bench.torch_python,
            like_workers=True,
        )
        theirs.append(_speed(peer["ends"]))
    yield Figure("LoRA tokens/s on the CPU", "transformers with PEFT", ours, theirs, "≥ 1")


def _speed(ends: list[float]) -> float:
    steps = [later - earlier for earlier, later in itertools.pairwise(ends[WARM_UP - 1 :])]
    return ROWS * LENGTH / statistics.median(steps)

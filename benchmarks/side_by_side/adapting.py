"""LoRA of rank 8 on every projection of SmolLM2-135M, computing in float32."""

from collections.abc import Iterator

import programs
from figures import Bench, Figure, steps_a_second

MODEL, RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
ROWS, LENGTH, STEPS = 4, 256, 12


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
        ours.append(
            ROWS * LENGTH * steps_a_second(programs.step_ends(run)[:-2])
        )  # the last two are read together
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
        theirs.append(ROWS * LENGTH * steps_a_second(peer["ends"]))
    yield Figure("LoRA tokens/s on the CPU", "transformers with PEFT", ours, theirs, "≥ 1")

"""`tpuflow plan` against the job's own compile of its step, on both sides of the memory limit.

    python benchmarks/plan_grid.py [NUMBER ...]

None of these cases was used to fit the analytic estimate. All of them take about an hour.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

# The size, the slice, the length, the remat policy, the mesh, the accumulation, and two batches.
PAIRS = (
    ("llama3-1b", "v4-8", 4096, "full", {}, 1, (152, 176)),
    ("llama3-3b", "v4-16", 2048, "qkv", {}, 1, (128, 152)),
    ("llama3-8b", "v4-64", 4096, "full", {"tensor": 2}, 1, (288, 336)),
    ("llama3-1b", "v5e-8", 4096, "attention", {}, 1, (80, 104)),
    ("llama3-3b", "v5e-32", 2048, "full", {}, 2, (1536, 1792)),
    ("llama3-8b", "v5e-64", 2048, "qkv", {}, 1, (384, 448)),
    ("llama3-8b", "v5p-32", 4096, "projections", {}, 1, (112, 128)),
    ("llama3-70b", "v5p-64", 4096, "full", {}, 1, (256, 352)),
    ("llama3-3b", "v5p-8", 1024, "none", {"data": 2}, 1, (52, 60)),
    ("llama3-3b", "v6e-8", 4096, "attention", {}, 1, (104, 120)),
    ("llama3-8b", "v6e-32", 4096, "qkv", {}, 1, (192, 224)),
)
CASES = [(*pair[:-1], batch) for pair in PAIRS for batch in pair[-1]]


def compare(number: int) -> dict[str, object]:
    size, accelerator, length, remat, mesh, parts, batch = CASES[number]
    train = {
        "batch_size": batch,
        "remat": remat,
        "mesh": {"tensor": 1} | mesh,
        "accumulation": parts,
    }
    settings = {
        "name": "grid",
        "accelerator": accelerator,
        "data": {"source": "synthetic", "length": length},
        "model": {"name": "decoder", "size": size},
        "train": train,
    }
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "settings.yaml")).write_text(yaml.safe_dump(settings))
        plan = json.loads(_output("-m", "tpuflow", "plan", config, "--json").stdout)
    changes = {"accelerator": accelerator, "model.size": size, "data.length": length}
    changes |= {f"train.{key}": value for key, value in train.items()}
    script = Path(__file__).with_name("tpu_compile.py")
    real = _output(script, "1b", *(f"{key}={value}" for key, value in changes.items()))
    refused = re.search(r"RESOURCE_EXHAUSTED.*?\(([\d.]+)G\)", real.stderr)
    gib = float(refused[1]) if refused else json.loads(real.stdout)["peak_gib"]
    return {
        "case": f"{size} on {accelerator}, {batch} x {length}",
        "plan_fits": plan["fits"],
        "step_fits": not refused,
        "of_the_chip": round(gib * 2**30 / plan["chip_bytes"], 3),
        "cheap_error": round(plan["estimated_bytes_per_chip"] / 2**30 / gib - 1, 3),
    }


def _output(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


if __name__ == "__main__":
    for number in list(map(int, sys.argv[1:])) or range(len(CASES)):
        print(json.dumps(compare(number)), flush=True)

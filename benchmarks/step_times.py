"""The plan's estimate of a step's time, against published runs of MaxText.

    python benchmarks/step_times.py

One run on each chip sets that chip's efficiency, and the others are held out. README.md has the
sources.
"""

import json
import os
from typing import NamedTuple

from tpuflow.core.offline import offline_environment

os.environ.update(offline_environment(), JAX_PLATFORMS="cpu")

from tpuflow.config.settings import Settings
from tpuflow.core.schema import TEXT, Column, Preprocessing, Schema
from tpuflow.models.spec import specify
from tpuflow.planner.search import estimate
from tpuflow.planner.workload import Workload


def dense(width: int, depth: int, heads: int, hidden: int, head_size: int = 128) -> dict:
    shape = {"width": width, "depth": depth, "heads": heads, "hidden": hidden}
    return {"options": shape | {"head_size": head_size, "vocabulary": 32_000, "tied": False}}


MODELS = {
    "Llama 3.1 8B": {"size": "llama3-8b"},
    "Llama 3.1 70B": {"size": "llama3-70b"},
    "Llama 2 70B": {"size": "llama3-70b", "options": {"vocabulary": 32_000}},
    "16B": dense(4096, 32, 64, 28_672),
    "22B": dense(6144, 48, 24, 24_576, 256),
    "32B": dense(8192, 32, 64, 28_672),
    "52B": dense(12_288, 32, 32, 49_152, 256),
    "64B": dense(8192, 64, 64, 28_672),
    "128B": dense(8192, 64, 128, 57_344),
}


class Published(NamedTuple):
    model: str
    accelerator: str
    length: int
    rows_per_chip: int
    remat: str  # tpuflow's nearest policy
    tensor: int = 1
    seconds: float = 0
    tflops_per_chip: float = 0  # where no time is given; it counts attention unhalved
    calibrates: bool = False


RUNS = (
    Published("Llama 3.1 8B", "v6e-16", 8192, 3, "qkv", seconds=3.393, calibrates=True),
    Published("Llama 3.1 8B", "v6e-8", 8192, 3, "qkv", seconds=3.443),
    Published("Llama 3.1 8B", "v6e-256", 8192, 4, "qkv", seconds=4.546),
    Published("Llama 3.1 70B", "v6e-64", 8192, 2, "qkv", seconds=18.688),
    Published("Llama 3.1 70B", "v6e-256", 8192, 5, "qkv", seconds=42.656),
    Published("Llama 2 70B", "v6e-256", 4096, 2, "qkv", seconds=9.052),
    Published("16B", "v5e-256", 2048, 6, "full", tflops_per_chip=120, calibrates=True),
    Published("32B", "v5e-256", 2048, 4, "full", tflops_per_chip=132),
    Published("64B", "v5e-256", 2048, 2, "full", tflops_per_chip=118),
    Published("128B", "v5e-256", 2048, 1, "qkv", 16, tflops_per_chip=110),
    Published("32B", "2xv5e-256", 2048, 4, "full", tflops_per_chip=128),
    Published("32B", "v5p-128", 2048, 7, "projections", 4, tflops_per_chip=328, calibrates=True),
    Published("64B", "v5p-128", 2048, 4, "projections", 4, tflops_per_chip=323),
    Published("128B", "v5p-256", 2048, 1, "projections", 8, tflops_per_chip=315),
    Published("22B", "v4-128", 2048, 13, "full", tflops_per_chip=156, calibrates=True),
    Published("52B", "v4-384", 2048, 7, "full", tflops_per_chip=154),
)


def compare(run: Published) -> dict[str, object]:
    model = {"name": "decoder", **MODELS[run.model]}
    chips = Settings(name="x", accelerator=run.accelerator).hardware.chips
    train = {"batch_size": run.rows_per_chip * chips, "remat": run.remat, "accumulation": 1}
    train |= {"mesh": {"tensor": run.tensor}}
    settings = Settings(name="x", accelerator=run.accelerator, model=model, train=train)
    column = Column(kind="tokens", shape=(3, run.length), vocabulary=258)
    spec = specify(settings, Preprocessing(row=Schema(inputs={TEXT: column}), classes=()))
    config, workload = spec.make_config(), Workload(spec)
    flops = 6 * (workload.parameters - config.vocabulary * config.width)
    flops += 12 * config.depth * config.heads * config.head_size * run.length
    published = run.seconds or flops * run.length * run.rows_per_chip / run.tflops_per_chip / 1e12
    seconds = estimate(settings, workload).candidate.speed.seconds
    return {
        "model": run.model,
        "accelerator": run.accelerator,
        "calibrates": run.calibrates,
        "published": round(published, 2),
        "estimated": round(seconds, 2),
        "error": round(seconds / published - 1, 3),
    }


if __name__ == "__main__":
    print(json.dumps({"runs": list(map(compare, RUNS))}))

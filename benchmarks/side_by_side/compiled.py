"""What the TPU compiler says of three decoders on slices that are not there, and one estimate."""

import importlib.util
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import maxtext_peer
import programs
from figures import Bench, Figure

WORKLOADS = {"W1": "w1", "W2": "8b", "W3": "70b"}  # the cases of tpu_compile.py
CYCLE_TARGETS = {"W1": "≤ 0.7", "W2": "≤ 0.7", "W3": "≤ 0.95"}
PUBLISHED = 7243  # tokens/s on each chip, for Llama 3.1 8B on v6e-16 in Google's tpu-recipes
SCRIPT = Path(__file__).parents[1] / "tpu_compile.py"


def measure(bench: Bench) -> Iterator[Figure]:
    missing = "" if importlib.util.find_spec("libtpu") else "needs libtpu"
    for name, case in WORKLOADS.items():
        rounds = [_round(bench, case) for _ in range(0 if missing else bench.rounds)]
        memory, seconds = ([[r[side][at] for r in rounds] for side in (0, 1)] for at in (0, 1))
        peer = "MaxText, vocabulary tiled"
        yield Figure(f"{name}: peak GiB a chip", peer, *memory, "≤ 0.9", "compiler", missing)
        yield Figure(f"{name}: TPU compile, s", peer, *seconds, "≤ 0.7", "timing", missing)
        why = "nothing sums cycles yet"
        yield Figure(f"{name}: cycles", "MaxText", (), (), CYCLE_TARGETS[name], "compiler", why)
    name, peer = "Tokens/s a chip: 8B, v6e-16, 3 x 8,192", "MaxText, as published"
    yield Figure(name, peer, [_estimate(bench.folder)], [PUBLISHED], "> 1", "estimate")


def _round(bench: Bench, case: str) -> tuple[tuple[float, float], tuple[float, float]]:
    """The peak and the seconds of each side. Both times include tracing."""
    ours = _output(SCRIPT, case, "train.remat=full", "train.accumulation=1")
    rows, length = map(int, ours["tokens"].split(" x "))
    settings = maxtext_peer.shaped_like(ours["options"], rows // ours["mesh"]["fsdp"], length)
    settings |= {"compile_topology": ours["accelerator"], "compile_topology_num_slices": 1}
    settings |= {"remat_policy": "full", "num_vocab_tiling": 8}
    said = maxtext_peer.lines(bench.maxtext, "train_compile", bench.folder, settings)
    began, ended = (next(at for at, line in said if w in line) for w in ("compiling", "complete!"))
    [peak] = re.findall(r"Peak memory: ([\d.]+)", "".join(line for _, line in said))
    return (ours["peak_gib"], ours["compile_seconds"]), (float(peak), ended - began)


def _estimate(folder: Path) -> float:
    document = {
        "accelerator": "v6e-16",
        "data": {"source": "synthetic", "length": 8192},
        "model": {"name": "decoder", "size": "llama3-8b"},
        "train": {"batch_size": 3 * 16},
    }
    plan = _output("-m", "tpuflow", "plan", programs.settings_file(folder, document), "--json")
    return 3 * 8192 / plan["step_seconds"]


def _output(*arguments: object) -> dict[str, Any]:
    return json.loads(subprocess.check_output([sys.executable, "-P", *map(str, arguments)]))

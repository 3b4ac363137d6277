"""A small decoder on the CPU: tokens a second, and the time from a start to the first step."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import maxtext_peer
import programs
from figures import Bench, Figure, steps_a_second

OPTIONS = {"width": 256, "depth": 4, "heads": 4, "kv_heads": 4, "head_size": 64, "hidden": 1024}
OPTIONS |= {"vocabulary": 8192, "tied": False}
ROWS, LENGTH, STEPS = 8, 256, 18
MAXTEXT = {"hardware": "cpu", "dtype": "float32", "attention": "dot_product", "steps": STEPS}
UNSCANNED = {"scan_layers": False, "remat_policy": "none"}


class Timed(NamedTuple):
    start: float
    tokens_per_second: float

    @classmethod
    def of(cls, ends: list[float]) -> "Timed":
        """From the seconds between the process's start and the end of each step."""
        return cls(ends[0], ROWS * LENGTH * steps_a_second(ends))


def document(steps: int, every: int) -> dict[str, Any]:
    return {
        "data": {"source": "synthetic", "length": LENGTH},
        "model": {"name": "decoder", "options": OPTIONS},
        "train": {"steps": steps, "batch_size": ROWS, "log_every": 1},
        "checkpoint": {"every_steps": every},
    }


def measure(bench: Bench) -> Iterator[Figure]:
    rounds = [_round(bench, bench.folder / str(number)) for number in range(bench.rounds)]
    speed = {name: [found[name].tokens_per_second for found in rounds] for name in rounds[0]}
    start = {name: [found[name].start for found in rounds] for name in rounds[0]}
    faster = max(speed["default"], speed["unscanned"], key=statistics.median)
    sooner = min(start["default"], start["unscanned"], key=statistics.median)
    name = "Training tokens/s on the CPU"
    yield Figure(name, "MaxText's faster setting", speed["ours"], faster, "≥ 1.3")
    yield Figure(name, "A plain JAX loop", speed["ours"], speed["plain"], "≥ 0.97")
    yield Figure("Worker start to first step, s", "MaxText", start["ours"], sooner, "≤ 0.4")
    name = "The same on a restart, s"
    yield Figure(name, "MaxText's first start", start["ours again"], sooner, "≤ 0.2")
    yield Figure(name, "MaxText with its cache", start["ours again"], start["cached"])


def _round(bench: Bench, folder: Path) -> dict[str, Timed]:
    def maxtext(**changes: Any) -> Timed:
        settings = maxtext_peer.shaped_like(OPTIONS, ROWS, LENGTH) | MAXTEXT | changes
        said = maxtext_peer.lines(bench.maxtext, "train", folder / "maxtext", settings)
        return Timed.of([at for at, line in said if "completed step" in line][: settings["steps"]])

    found = {"default": maxtext(jax_cache_dir=folder / "cache"), **_ours(folder)}
    plain = programs.peer("plain_loop.py", STEPS, ROWS, LENGTH, *OPTIONS.values())
    found["plain"] = Timed.of([at - plain["born"] for at in plain["ends"]])
    found["unscanned"] = maxtext(**UNSCANNED)
    found["cached"] = maxtext(jax_cache_dir=folder / "cache")
    return found


def _ours(folder: Path) -> dict[str, Timed]:
    """A run that is interrupted after its first checkpoint, and then goes on from the last."""
    config = programs.settings_file(folder, document(STEPS + 12, STEPS))
    run = folder / "storage/runs/one"
    saved = run / f"checkpoints/{STEPS}/manifest.json"
    first = programs.run(config, "--run-id", "one", until=saved.exists)
    ends = [at - first.worker_born for at in programs.step_ends(run)]
    again = programs.run(config, "--run-id", "one")
    resumed = programs.step_ends(run)[again.result["resumed_from_step"]]
    return {"ours": Timed.of(ends[:STEPS]), "ours again": Timed.of([resumed - again.worker_born])}

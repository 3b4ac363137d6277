"""Kills a training run of two hosts at seeded random moments, and compares it with an unbroken one.

    python benchmarks/kills.py [KILLS] [SEED]

The last attempt is `tpuflow run`. Before it, only the train step is started, which is
what a platform retries. Anything wrong fails an assertion.
"""

import collections
import contextlib
import itertools
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from tpuflow.config.settings_file import load_settings
from tpuflow.core.offline import offline_environment
from tpuflow.core.progress import EVENTS_VARIABLE
from tpuflow.launch.training import train
from tpuflow.preflight.preparation import prepare
from tpuflow.preflight.resolution import resolve

STEPS_A_KILL, EVERY_STEPS, PATIENCE_SECONDS = 16, 8, 300
RARELY = "checkpoint.every_steps=1000"  # where nothing is killed, since saving takes the longest
KINDS = list(
    itertools.product(("saving", "stepping", "starting"), ("SIGKILL", "SIGTERM"), ("one", "all"))
)
TRAIN_STEP = """
import sys
from tpuflow.runs.artifacts import Prepared, Run
from tpuflow.components.step import step
from tpuflow.launch.training import train
with step("train"):
    train(Run.read(sys.argv[1]), Prepared.read(sys.argv[2]))
"""


def whole_run(config: Path, run_id: str) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "tpuflow", "run", config, "--run-id", run_id, "--json"]
    done = subprocess.run([*command, "--set", RARELY], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def logged(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def saved_steps(run: Path) -> set[int]:
    return {int(file.parent.name) for file in run.glob("checkpoints/*/manifest.json")}


def is_saving(run: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):  # an old checkpoint is being removed
        begun = [int(folder.name) for folder in run.glob("checkpoints/*")]
        return max(begun, default=0) > max(saved_steps(run), default=0)
    return False


def attempt(folder: Path, kind: tuple[str, str, str], share: float, step_seconds: float) -> bool:
    """Start the train step and kill it. Return whether that cut a save short."""
    (moment, name, whom), run, events = kind, folder / "storage/runs/broken", folder / "events"
    events.write_text("")
    command = [sys.executable, "-P", "-c", TRAIN_STEP, run / "run.json", folder / "prepared.json"]
    with subprocess.Popen(command, env=os.environ | {EVENTS_VARIABLE: str(events)}) as launcher:

        def workers() -> list[int]:
            children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text()
            return list(map(int, children.split()))

        def wait_for(condition: Callable[[], bool]) -> None:
            end = time.monotonic() + PATIENCE_SECONDS
            while not condition():
                assert launcher.poll() is None and time.monotonic() < end, events.read_text()
                time.sleep(0.002)

        try:
            wait_for(lambda: len(workers()) == 2)
            if moment != "starting":
                wait_for(lambda: '"saver"' in events.read_text())
            if moment == "saving":
                wait_for(lambda: is_saving(run))
            longest = {"starting": 6, "stepping": 2 * EVERY_STEPS * step_seconds, "saving": 0.2}
            time.sleep(share * longest[moment])
            was_training, victims = '"saver"' in events.read_text(), workers()
            for pid in victims if whom == "all" else [victims[int(share * 1000) % 2]]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.Signals[name])
            assert launcher.wait(PATIENCE_SECONDS) == 42, events.read_text()
        finally:
            launcher.kill()
    if name == "SIGTERM" and was_training:
        seen = [int(n.replace(",", "")) for n in re.findall(r'"step ([\d,]+)/', events.read_text())]
        assert max(saved_steps(run)) == logged(run)[-1]["step"] >= max(seen, default=0)
    assert "damaged" not in events.read_text()
    return is_saving(run)


def main(kills: int = 100, seed: int = 0) -> None:
    os.environ.update(offline_environment())
    draw, steps = random.Random(seed), STEPS_A_KILL * (kills + 4)
    settings = {
        "name": "kills",
        "storage": "storage",
        "accelerator": "cpu-2x2",
        "data": {"source": "synthetic", "length": 32},
        "model": {"name": "decoder", "options": {"width": 32, "heads": 2, "hidden": 64}},
        "train": {"steps": steps, "batch_size": 8, "log_every": 1},
        "checkpoint": {"every_steps": EVERY_STEPS},
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["TMPDIR"] = name  # for what killed workers leave behind
        (config := folder / "settings.yaml").write_text(yaml.safe_dump(settings))
        runs, unbroken = (
            folder / "storage/runs",
            resolve(load_settings(config, [RARELY]), "train", "unbroken"),
        )
        expected = train(unbroken, prepare(unbroken))
        pace = statistics.median(line["step_seconds"] for line in logged(runs / "unbroken"))
        prepare(resolve(load_settings(config), "train", "broken")).write(f"{name}/prepared.json")
        kinds = [KINDS[index % len(KINDS)] for index in range(kills)]
        draw.shuffle(kinds)
        cut_short = 0
        for number, kind in enumerate(kinds, 1):
            cut_short += attempt(folder, kind, draw.random(), pace)
            reached = max(saved_steps(runs / "broken"), default=0)
            print(f"{number}/{kills} {' '.join(kind)}: at step {reached}", file=sys.stderr)
        result, lines = whole_run(config, "broken"), logged(runs / "broken")
        assert result["weights_sha256"] == expected.weights_sha256
        assert [line["step"] for line in lines] == list(range(1, steps + 1))
        assert [x["loss"] for x in lines] == [x["loss"] for x in logged(runs / "unbroken")]
    figures = {
        "kills": collections.Counter(word for kind in kinds for word in kind),
        "left_half_a_checkpoint": cut_short,
        "steps": steps,
        "last_resumed_from": result["resumed_from_step"],
        "weights_sha256": result["weights_sha256"],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

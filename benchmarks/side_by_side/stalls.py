"""A run that reads text and saves every 100 steps, against its own step on one batch for ever.

A shared machine's speed drifts by more than the target. So both run at once, and are stopped and
continued in turn, and each is charged for its own turns. That includes its work in the background.
"""

import contextlib
import itertools
import json
import os
import pydoc_data.topics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import programs
import psutil
import training
from figures import Bench, Figure

from tpuflow.launch.processes import CPU_VARIABLES

EVERY, LEAD, TURN_SECONDS = 100, 20, 1
Turns = list[tuple[float, float]]


def measure(bench: Bench) -> Iterator[Figure]:
    source = bench.folder / "text.jsonl"
    passages = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    source.write_text("".join(json.dumps({"text": text}) + "\n" for text in passages if text))
    document = training.document(EVERY * bench.rounds + LEAD + 5, EVERY)
    document["data"] |= {"source": str(source), "validation_share": 0, "test_share": 0.01}
    config, run = programs.settings_file(bench.folder, document), bench.folder / "storage/runs/one"
    bare_ends = bench.folder / "ends.txt"
    command = [sys.executable, "-P", programs.PEERS / "bare_step.py", config, bare_ends]
    bare = psutil.Popen(command, env=os.environ | CPU_VARIABLES, stdin=subprocess.DEVNULL)
    try:
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(programs.run, config, "--run-id", "one")
            while not running.done() and not (worker := next(programs.workers(), None)):
                time.sleep(0.2)
            ours, theirs = _take_turns(worker, bare, run / "trained.json")
            running.result()
    finally:
        bare.kill()
    ends, others = programs.step_ends(run), list(map(float, bare_ends.read_text().split()))
    spans = list(itertools.pairwise(ends[LEAD::EVERY]))  # each holds one checkpoint
    with_both = [_within(ours, *span) for span in spans]
    beside = [[at for at in others if start <= at <= stop] for start, stop in spans]
    bare_times = [EVERY * _within(theirs, at[0], at[-1]) / (len(at) - 1) for at in beside]
    name = "100 steps with input and a checkpoint, s"
    yield Figure(name, "The same steps with neither", with_both, bare_times, "≤ 1.03")


def _take_turns(worker: psutil.Process, bare: psutil.Process, done: Path) -> tuple[Turns, Turns]:
    turns: tuple[Turns, Turns] = [], []
    with contextlib.suppress(psutil.NoSuchProcess):
        while not done.exists():
            for own, going, waiting in (turns[1], bare, worker), (turns[0], worker, bare):
                waiting.suspend()
                began = time.time()
                going.resume()
                time.sleep(TURN_SECONDS)
                own.append((began, time.time()))
    return turns


def _within(turns: Turns, start: float, stop: float) -> float:
    return sum(max(0, min(stop, ended) - max(start, began)) for began, ended in turns)

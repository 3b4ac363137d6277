"""Runs the `tpuflow` command as a user does, and the peers' scripts."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tpuflow.launch.processes import CPU_VARIABLES
from tpuflow.runs.job import WORKER_MODULE

PEERS = Path(__file__).with_name("peers")


class Ran(NamedTuple):
    result: dict[str, Any]
    seconds: float
    worker_born: float  # by the wall clock
    log: str


def settings_file(folder: Path, document: Mapping[str, Any]) -> Path:
    """The storage is beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "settings.yaml"
    path.write_text(yaml.safe_dump({"name": "bench", "storage": "storage", **document}))
    return path


def run(config: Path, *arguments: str, until: Callable[[], bool] | None = None) -> Ran:
    """Once `until` holds, the run is interrupted."""
    command = [sys.executable, "-P", "-m", "tpuflow", "run", str(config), *arguments, "--json"]
    began, born, is_stopped = time.perf_counter(), 0.0, False
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=log)
        while process.poll() is None:
            born = born or next(map(_born, workers()), 0)
            if until and not is_stopped and (is_stopped := until()):
                process.send_signal(signal.SIGINT)
            time.sleep(0.05 if born else 0.25)
        seconds = time.perf_counter() - began
        log.seek(0)
        said = log.read()
        if process.returncode and not is_stopped:
            raise SystemExit(said)
    return Ran(json.loads(process.stdout.read()), seconds, born, said)


def step_ends(run: Path) -> list[float]:
    """By the wall clock, for a run that logs every step."""
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    return [event.wall_time for event in sorted(events, key=lambda event: event.step)]


def peer(
    script: str, *arguments: object, python: str | Path = sys.executable, like_workers: bool = False
) -> dict[str, Any]:
    """Return the JSON that a script ends with, the wall clock at its start, and its `seconds`."""
    born, command = time.time(), [str(python), "-P", str(PEERS / script), *map(str, arguments)]
    environment = os.environ | (CPU_VARIABLES if like_workers else {})
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise SystemExit(f"{script} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1]) | {"born": born, "seconds": time.time() - born}


def workers() -> Iterator[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        yield from (p for p in psutil.Process().children(True) if WORKER_MODULE in p.cmdline())


def _born(process: psutil.Process) -> float:
    """psutil counts from the second of the boot, and so may be a second early."""
    return process.create_time() - psutil.boot_time() + time.time() - _uptime()


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)

"""Runs steps as a platform does: in processes of their own, with its variables set."""

import contextlib
import json
import os
import subprocess
import sys

from support import launcher
from tpuflow.core import storage
from tpuflow.pipelines.compiler import compile_pipeline
from tpuflow.preflight.preparation import prepare
from tpuflow.preflight.resolution import resolve

# Two hosts of four chips, computing as `cpu-2x4` does.
TWO_HOSTS = (
    "accelerator=v5e-8",
    "launch.chips_per_host=4",
    "train.precision=float32",
    "image=flow:1",
)
TRAIN_STEP = """
import sys, types
from tpuflow.components.train.component import train
paths = (f"{sys.argv[1]}/{name}" for name in ("run", "data", "out"))
train(*(types.SimpleNamespace(path=path, metadata={}) for path in paths))
"""


def attempt_compiled(path, environment, **form):
    command = [sys.executable, "-P", launcher.__file__, path, json.dumps(form)]
    variables = os.environ | environment
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)


def attempt_pipeline(settings, target, environment, folder, run_id="one", pipeline="", **form):
    pipeline = pipeline or ("command" if settings.command else "train")
    compile_pipeline(settings, pipeline, target, folder / "pipeline.yaml")
    return attempt_compiled(folder / "pipeline.yaml", environment, run_id=run_id, **form)


def run_pipeline(settings, target, environment, folder, run_id="one", **more):
    """Return the log and the summary."""
    done = attempt_pipeline(settings, target, environment, folder, run_id, **more)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, json.loads(storage.read(f"{settings.storage}/runs/{run_id}/summary.json"))


class TrainStep:
    """The train step of one execution of a run, which can be started again as KFP retries it."""

    def __init__(self, settings, folder):
        self.run, self._folder = resolve(settings, "train", "one"), folder
        self.run.write(str(folder / "run"))
        prepare(self.run).write(str(folder / "data"))

    @property
    def log(self):
        return (self._folder / "log").read_text()

    @property
    def result(self):
        return json.loads((self._folder / "out").read_text())

    @contextlib.contextmanager
    def started(self, environment):
        command = [sys.executable, "-P", "-c", TRAIN_STEP, self._folder]
        with (self._folder / "log").open("w") as log:
            process = subprocess.Popen(
                command, env=os.environ | environment, stdout=log, stderr=log
            )
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    def finish(self, environment):
        with self.started(environment) as process:
            return process.wait(300)

"""Runs a step's plain Python in the test's own process."""

import contextlib
import os
import pkgutil
import signal

import jax
import pyarrow as pa
import pytest

from support import eager
from tpuflow.config import overrides
from tpuflow.config.settings_file import settings_from
from tpuflow.core.errors import Interrupted
from tpuflow.core.layout import Layout
from tpuflow.data.blocks import Blocks
from tpuflow.launch import launcher, processes
from tpuflow.launch.worker import JOBS
from tpuflow.parallel.sharding import make_mesh
from tpuflow.preflight.preparation import prepare
from tpuflow.preflight.resolution import resolve
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.summary import Summary
from tpuflow.training import loop, monitor, record

SMALL = {
    "name": "colours",
    "model": {"name": "mlp"},
    "train": {"steps": 12, "batch_size": 16, "log_every": 1},
    "checkpoint": {"every_steps": 4},
}
# The least that beats its baseline on a small table, and so is promoted.
LEARNER = ("model.options={width: 8, depth: 1}", "train.steps=30", "train.learning_rate=0.05")
LEARNER += ("checkpoint.every_steps=30",)


def settings_for(source, storage, *changes):
    places = [("data.source", str(source)), ("storage", str(storage))]
    return settings_from(SMALL, places + overrides.parse(changes))


def prepared_run(source, storage, *changes, run_id="one"):
    run = resolve(settings_for(source, storage, *changes), "train", run_id)
    prepared = prepare(run)
    return run.with_defaults(prepared.chosen), Dataset.read(prepared.dataset)


def mesh_of(settings):
    return make_mesh(settings.mesh_shape, jax.devices()[: settings.hardware.devices])


def train(source, storage, *changes, run_id="one"):
    run, dataset = prepared_run(source, storage, *changes, run_id=run_id)
    return run, record.hashed(run, loop.train(run, dataset, mesh_of(run.settings)))


@contextlib.contextmanager
def stopping_at(step):
    add = monitor.Monitor.add

    def preempting(self, now, metrics):
        add(self, now, metrics)
        if now == step:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted, match=f"step {step}"):
        patch.setattr(monitor.Monitor, "add", preempting)
        yield


def stop_at(step, *arguments, **options):
    with stopping_at(step):
        train(*arguments, **options)
    return prepared_run(*arguments, **options)[0]


def rows_of(run, dataset, split):
    blocks = Blocks(run.layout, dataset.splits[split])
    return pa.concat_tables(blocks.batches(0, blocks.rows, 1000))


def ids_by_split(run, dataset):
    return {split: rows_of(run, dataset, split)["id"].to_pylist() for split in dataset.splits}


def changed(run, *changes):
    settings = settings_from(run.settings.model_dump(), overrides.parse(changes))
    return run.model_copy(update={"settings": settings})


def launch_here(job):
    """In place of the launcher, whose new processes take most of a small run's time."""
    launched.append(job.kind)
    if job.run.settings.hardware.hosts > 1:
        return processes.launch(job)
    job.store()
    pkgutil.resolve_name(JOBS[job.kind])(job, mesh_of(job.run.settings))


launched = []  # the kinds of the last `whole_run`'s jobs


def whole_run(settings, pipeline="train", run_id="one", **form):
    """The pipeline's own graph and components, in this process.

    Its jobs run here too, unless they have several hosts.
    """
    launched.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "_launch", launch_here)
        eager.run_graph(settings, pipeline, run_id, **form)
    return Summary.read(Layout(settings.storage).run(run_id, "summary.json"))

"""The record that a run's training has reached its last step, and of how long its steps took."""

import numpy as np

from tpuflow.checkpoints.catalogue import resumable_checkpoints
from tpuflow.checkpoints.chunks import weights_sha256
from tpuflow.models.spec import ModelSpec
from tpuflow.runs.artifacts import Run, Trained
from tpuflow.runs.bases import find_base
from tpuflow.runs.metrics_log import read_metrics
from tpuflow.runs.timings import Timing, add_timing

_FILE = "trained.json"
MIN_TIMED_STEPS = 10


def record(run: Run, trained: Trained) -> None:
    # A job that is restarted after its last step must not hide where this execution began.
    known = finished(run)
    if not known or known.execution != trained.execution:
        trained.write(run.uri(_FILE))


def record_timing(run: Run, spec: ModelSpec, start: int, remat: str, accumulation: int) -> None:
    """For later plans. Steps up to `start` may have run on other chips, and the first ones after it
    include the warm-up."""
    settings, shape = run.settings, run.settings.mesh_shape
    lines = [line for line in read_metrics(run) if line["step"] > start]
    steps = np.diff([line["step"] for line in lines])
    if steps.sum() < MIN_TIMED_STEPS:
        return
    timing = Timing(
        run_id=run.run_id,
        chip=settings.hardware.chip.name,
        accelerator=settings.hardware.name,
        batch_size=settings.train.global_batch,
        length=spec.preprocessing.row.length,
        mesh=(shape["data"], shape["fsdp"], shape["tensor"]),
        remat=remat,
        accumulation=accumulation,
        step_seconds=np.average([line["step_seconds"] for line in lines[1:]], weights=steps),
    )
    add_timing(settings, spec, timing)


def hashed(run: Run, trained: Trained) -> Trained:
    """Add the hash of the last weights, which reads them back and so checks them too."""
    if not trained.weights_sha256:
        last = resumable_checkpoints(run)[-1].model(run)
        digest = weights_sha256(last.arrays, last.checksums)
        trained = trained.model_copy(update={"weights_sha256": digest})
        trained.write(run.uri(_FILE))
    return trained


def forget(run: Run) -> None:
    run.folder.remove(_FILE)


def finished(run: Run) -> Trained | None:
    trained, saved = Trained.find(run.uri(_FILE)), resumable_checkpoints(run)
    is_over = saved and saved[-1].is_last(run.settings.train)
    if saved and (base := saved[-1].base) and not find_base(run.layout, base.name):
        return None  # so that a job stores it anew
    return trained if trained and is_over and trained.steps == saved[-1].step else None

"""The record that a run's training has reached its last step."""

from tpuflow.components.checkpoint.catalogue import resumable_checkpoints
from tpuflow.components.handoffs import Run, Trained
from tpuflow.core import storage

_FILE = "trained.json"


def record(run: Run, trained: Trained) -> None:
    # A job that is restarted after its last step must not hide where this execution began.
    known = finished(run)
    if not known or known.execution != trained.execution:
        trained.write(run.uri(_FILE))


def forget(run: Run) -> None:
    storage.remove(run.uri(_FILE))


def finished(run: Run) -> Trained | None:
    trained, saved = Trained.find(run.uri(_FILE)), resumable_checkpoints(run)
    steps = run.settings.train.steps
    return trained if trained and saved and trained.steps == saved[-1].step == steps else None

"""The record that a run's training has reached its last step."""

from tpuflow.checkpoints.catalogue import resumable_checkpoints
from tpuflow.checkpoints.chunks import weights_sha256
from tpuflow.runs.artifacts import Run, Trained
from tpuflow.runs.bases import find_base

_FILE = "trained.json"


def record(run: Run, trained: Trained) -> None:
    # A job that is restarted after its last step must not hide where this execution began.
    known = finished(run)
    if not known or known.execution != trained.execution:
        trained.write(run.uri(_FILE))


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

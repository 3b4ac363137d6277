"""The record that a run's training has reached its last step."""

from tpuflow.components.handoffs import Run, Trained

_FILE = "trained.json"


def record(run: Run, trained: Trained) -> None:
    # A job that is restarted after its last step must not hide where this execution began.
    known = finished(run)
    if not known or known.execution != trained.execution:
        trained.write(run.uri(_FILE))


def finished(run: Run) -> Trained | None:
    trained = Trained.find(run.uri(_FILE))
    return trained if trained and trained.steps == run.settings.train.steps else None

"""The train step."""

from tpuflow.components.handoffs import Prepared, Run, Trained
from tpuflow.components.launch.job import Job
from tpuflow.components.launch.launcher import is_unfinished, launch
from tpuflow.components.registry import Registry
from tpuflow.components.train.record import finished


def train(run: Run, prepared: Prepared) -> Trained:
    registry = Registry.of(run.settings)
    champion = registry.champion()
    job = Job(
        kind="train",
        run=run,
        dataset=prepared.dataset,
        to_predict=prepared.to_predict,
        champion=registry.uri(champion.version) if champion else "",
    )
    trained = finished(run)
    # A job that has trained may still be predicting, and a restarted step must see it out.
    if not trained or is_unfinished(job):
        launch(job)
        trained = finished(run)
    assert trained
    if trained.execution == run.execution:
        return trained
    return trained.model_copy(update={"status": "reused", "resumed_from_step": trained.steps})

"""The train step."""

from tpuflow.checkpoints.catalogue import set_aside
from tpuflow.checkpoints.damage import DamagedArrays
from tpuflow.checkpoints.model_reuse import earlier_training
from tpuflow.core.errors import TpuflowError
from tpuflow.launch.launcher import is_unfinished, launch
from tpuflow.preflight.checks import check_unplanned
from tpuflow.preflight.contest import contest_with
from tpuflow.runs.artifacts import Prepared, Run, Trained
from tpuflow.runs.job import Job
from tpuflow.runs.registry import Registry
from tpuflow.training.record import finished, hashed


def train(run: Run, prepared: Prepared) -> Trained:
    trained = _train(run.with_defaults(prepared.chosen), prepared)
    name = prepared.dataset.split("/")[-2]
    return trained.model_copy(
        update={"chosen": prepared.chosen, "dataset": name, "span": prepared.span}
    )


def _train(run: Run, prepared: Prepared) -> Trained:
    if not run.plan:
        check_unplanned(run.settings)
    if reused := earlier_training(run, prepared.span):
        return reused
    champion = Registry.of(run.settings).champion()
    job = Job(
        kind="train",
        run=run,
        dataset=prepared.dataset,
        to_predict=prepared.to_predict,
        scores_start=prepared.scores_start,
        contest=contest_with(run, prepared.dataset, champion) if champion else None,
    )
    # A job that has trained may still be predicting, and a restarted step must see it out.
    if not finished(run) or is_unfinished(job):
        launch(job)
    trained = _read_back(job)
    if trained.execution == run.execution:
        return trained
    return trained.model_copy(update={"status": "reused", "resumed_from_step": trained.steps})


def _read_back(job: Job) -> Trained:
    """If the last checkpoint is damaged, train once more from the one before it."""
    run = job.run
    if trained := finished(run):
        try:
            return hashed(run, trained)
        except DamagedArrays as error:
            set_aside(run, trained.steps, str(error))
    launch(job)
    if not (trained := finished(run)):
        raise TpuflowError(
            f"The last checkpoint in {run.uri()} is damaged again. Check the storage."
        )
    return hashed(run, trained)

"""The training job. Before it lets the chips go, it does what later steps would queue for."""

import functools

from jax.sharding import Mesh

from tpuflow.checkpoints.catalogue import best_checkpoint, set_aside
from tpuflow.checkpoints.damage import DamagedArrays
from tpuflow.data.prediction_rows import row_to_predict
from tpuflow.engine import hosts
from tpuflow.inference.evaluate_job import score_both, score_model, score_start
from tpuflow.inference.predict_job import predict_rows
from tpuflow.inference.scores import Score
from tpuflow.inference.verdict import judge
from tpuflow.runs.artifacts import Run
from tpuflow.runs.dataset import UNSPLIT, Dataset
from tpuflow.runs.job import Job
from tpuflow.runs.registry import Model, open_model
from tpuflow.training import loop
from tpuflow.training.record import record
from tpuflow.training.saving import reading_checkpoint


def work(job: Job, mesh: Mesh) -> None:
    run, dataset = job.run, Dataset.read(job.dataset)
    trained = loop.train(run, dataset, mesh)
    hosts.on_leader("recording", lambda: record(run, trained))
    if run.settings.evaluate.accelerator:
        return  # these chips are not for scoring, and what to predict with may depend on the score
    model, score = _score_best(run, dataset, mesh)
    start, contest = (
        score_start(run, model, dataset, mesh) if job.scores_start else None,
        job.contest,
    )
    meet = functools.partial(score_both, run, model, mesh=mesh)
    is_promoted = judge(run.settings, score, start, contest, meet).promoted
    if run.settings.predict.accelerator or not run.kind.predicts:
        return
    if not run.predict_snapshot:
        predict_rows(run, model, dataset, "test", mesh)
    if not job.to_predict:
        return
    if run.model:
        model = open_model(run.model)
    elif not is_promoted and not run.is_rehearsal:
        if not contest:
            return
        model = open_model(contest.champion)
    rows = Dataset.read(job.to_predict)
    asked = {"row": row_to_predict(run.settings.predict, model.spec)}
    if rows.splits and model.spec.preprocessing.model_copy(update=asked).reads(rows.preprocessing):
        predict_rows(run, model, rows, UNSPLIT, mesh)


def _score_best(run: Run, dataset: Dataset, mesh: Mesh) -> tuple[Model, Score]:
    while True:
        best = best_checkpoint(run)
        hosts.barrier("best chosen")
        try:
            with reading_checkpoint(run, best.step):
                return best.model(run), score_model(run, best.model(run), dataset, mesh)
        except DamagedArrays as error:
            hosts.on_leader(
                "setting aside", functools.partial(set_aside, run, best.step, str(error))
            )

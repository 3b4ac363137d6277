"""Finds a model's test scores, and launches a job for those that are missing."""

from tpuflow.inference.scores import Score, score_uri
from tpuflow.launch.launcher import launch
from tpuflow.preflight.orders import dataset_for
from tpuflow.runs import reuse
from tpuflow.runs.artifacts import Contest, Prepared, Run
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.job import Job
from tpuflow.runs.registry import open_model


def scores_on_test(
    run: Run, prepared: Prepared, model_uri: str, contest: Contest | None = None
) -> list[Score | None]:
    """Return the scores of a model and of its start, and then of both sides in a contest.

    The training job has usually left them. Otherwise one job works out all that are missing.
    """
    run, model = run.with_defaults(prepared.chosen), open_model(model_uri)
    dataset = dataset_for(run, prepared.dataset, model)
    rows = Dataset.read(dataset)
    uris = [score_uri(run, model, rows), score_uri(run, model, rows, True) * prepared.scores_start]
    if contest:
        uris.append(score_uri(run, model, Dataset.read(contest.ours)))
        uris.append(score_uri(run, open_model(contest.champion), Dataset.read(contest.theirs)))
    if not all(reuse.find(Score, uri) for uri in uris if uri):
        launch(
            Job(
                kind="evaluate",
                run=run,
                dataset=dataset,
                model=model,
                scores_start=prepared.scores_start,
                contest=contest,
            )
        )
    return [Score.read(uri) if uri else None for uri in uris]

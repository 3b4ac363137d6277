"""The job that scores a model on the test split, and the weights that it started from."""

from collections.abc import Callable

from jax.sharding import Mesh

from tpuflow.checkpoints.loading import load_model, open_lookups
from tpuflow.checkpoints.pretrained.loading import starting_weights
from tpuflow.engine import hosts
from tpuflow.engine.network import Network, Weights
from tpuflow.inference.folds import score_by_fold
from tpuflow.inference.scores import Score, score_uri
from tpuflow.runs import reuse
from tpuflow.runs.artifacts import Contest, Run
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.job import Job
from tpuflow.runs.registry import Model, open_model


def work(job: Job, mesh: Mesh) -> None:
    assert job.model
    dataset = Dataset.read(job.dataset)
    score_model(job.run, job.model, dataset, mesh)
    if job.scores_start:
        score_start(job.run, job.model, dataset, mesh)
    if job.contest and job.contest.rows:
        score_both(job.run, job.model, job.contest, mesh)


def score_model(run: Run, model: Model, dataset: Dataset, mesh: Mesh) -> Score:
    # Two recommenders are measured against one idea of what a user likes.
    liked = {"liked_above": dataset.preprocessing.liked_above}
    spec = model.spec.model_copy(
        update={"preprocessing": model.spec.preprocessing.model_copy(update=liked)}
    )

    def load() -> tuple[Network, Weights]:
        return load_model(model.model_copy(update={"spec": spec}), mesh, run.settings.compute_dtype)

    return _score(run, score_uri(run, model, dataset), dataset, load)


def score_start(run: Run, model: Model, dataset: Dataset, mesh: Mesh) -> Score:
    def load() -> tuple[Network, Weights]:
        network = Network(model.spec, mesh, run.settings.compute_dtype)
        open_lookups(network, model.lookups)
        return network, starting_weights(run, network)

    return _score(run, score_uri(run, model, dataset, at_start=True), dataset, load)


def score_both(run: Run, model: Model, contest: Contest, mesh: Mesh) -> tuple[Score, Score]:
    ours = score_model(run, model, Dataset.read(contest.ours), mesh)
    return ours, score_model(run, open_model(contest.champion), Dataset.read(contest.theirs), mesh)


def _score(
    run: Run, uri: str, dataset: Dataset, load: Callable[[], tuple[Network, Weights]]
) -> Score:
    # Another run may store it between two hosts' looks.
    if hosts.from_leader(bool(reuse.find(Score, uri))):
        return Score.read(uri)
    scored, guesses = score_by_fold(*load(), run.layout, dataset, run.settings.inference_batch_size)
    rows = dataset.source_rows("test")
    score = Score(**dict(scored), execution=run.execution, rows=rows, guesses=guesses)
    hosts.on_leader("scoring", lambda: score.write(uri))
    return score

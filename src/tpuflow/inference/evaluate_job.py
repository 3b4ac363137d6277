"""The job that scores a model on the test split, and the weights that it started from."""

from collections.abc import Callable

from jax.sharding import Mesh

from tpuflow.checkpoints.loading import load_model, open_lookups
from tpuflow.checkpoints.pretrained.loading import starting_weights
from tpuflow.checkpoints.pretrained.staging import shares_head
from tpuflow.engine import hosts
from tpuflow.engine.network import Network, Weights
from tpuflow.inference.answering import AnswerScorer
from tpuflow.inference.scorer import Scorer
from tpuflow.inference.scores import Score, score_uri
from tpuflow.models import answer_metrics
from tpuflow.models.tasks.options import settled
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


def score_model(
    run: Run, model: Model, dataset: Dataset, mesh: Mesh, diagnoses: bool = True
) -> Score:
    # Two models are measured with one idea of what a user likes, and of which class is sought.
    asked = (
        settled(run.settings, dataset.preprocessing, run.had_rare_class)
        if model.spec.task == run.settings.task
        else None
    )
    shared = asked.model_dump(include={"liked_above", "positive", "k"}) if asked else {}
    spec = model.spec.model_copy(
        update={"preprocessing": model.spec.preprocessing.model_copy(update=shared)}
    )

    def load() -> tuple[Network, Weights]:
        return load_model(model.model_copy(update={"spec": spec}), mesh, run.settings.compute_dtype)

    return _score(run, score_uri(run, model, dataset), dataset, load, diagnoses)


def score_start(run: Run, model: Model, dataset: Dataset, mesh: Mesh) -> Score:
    def load() -> tuple[Network, Weights]:
        calibration, start = None, run.pretrained
        if start and start.format == "tpuflow":
            earlier = open_model(start.location).spec
            calibration = earlier.calibration if shares_head(earlier, model.spec) else None
        spec = model.spec.model_copy(update={"calibration": calibration})
        network = Network(spec, mesh, run.settings.compute_dtype)
        open_lookups(network, model.lookups)
        return network, starting_weights(run, network)

    return _score(run, score_uri(run, model, dataset, at_start=True), dataset, load, False)


def score_both(run: Run, model: Model, contest: Contest, mesh: Mesh) -> tuple[Score, Score]:
    ours = score_model(run, model, Dataset.read(contest.ours), mesh)
    champion, theirs = open_model(contest.champion), Dataset.read(contest.theirs)
    return ours, score_model(run, champion, theirs, mesh, diagnoses=False)


def _score(
    run: Run,
    uri: str,
    dataset: Dataset,
    load: Callable[[], tuple[Network, Weights]],
    diagnoses: bool,
) -> Score:
    # Another run may store it between two hosts' looks.
    if hosts.from_leader(bool(reuse.find(Score, uri))):
        return Score.read(uri)
    network, weights = load()
    scorer = Scorer(network, run.settings, run.layout, dataset, diagnoses)
    scored, guesses, diagnosis = scorer.score(weights)
    if answer_metrics.asked(run.settings):
        answerer = AnswerScorer(run, network, dataset, "test", run.settings.evaluate.max_documents)
        answered = answerer.answered(weights, may_replace=True)
        scored = answered.added_to(scored)
        diagnosis = diagnosis.model_copy(update={"answers": answered.shown})
    score = Score(
        **dict(scored),
        execution=run.execution,
        rows=dataset.source_rows("test"),
        guesses=guesses,
        metric=network.spec.preprocessing.metric,
        diagnosis=diagnosis,
    )
    hosts.on_leader("scoring", lambda: score.write(uri))
    return score

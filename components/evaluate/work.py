"""The evaluate step."""

from tpuflow.components.evaluate.scores import Score, score_uri
from tpuflow.components.handoffs import Evaluated, Exported, Prepared, Run, status
from tpuflow.components.launch.job import Job
from tpuflow.components.launch.launcher import launch
from tpuflow.components.prepare.work import dataset_for
from tpuflow.components.registry import Registry, open_model
from tpuflow.core import reuse
from tpuflow.core.dataset import Dataset


def evaluate(run: Run, prepared: Prepared, exported: Exported) -> Evaluated:
    score = score_on_test(run, prepared, exported.uri)
    Registry.of(run.settings).note_metrics(exported.uri, score.measures.metrics)
    return Evaluated(status=status(score.execution == run.execution), measures=score.measures)


def score_on_test(run: Run, prepared: Prepared, model_uri: str) -> Score:
    """Find a model's score, which the training job has usually left, or launch a job for it."""
    model = open_model(model_uri)
    dataset = dataset_for(run, prepared.dataset, model)
    uri = score_uri(run, model, Dataset.read(dataset))
    if not reuse.find(Score, uri):
        launch(Job(kind="evaluate", run=run, dataset=dataset, model=model))
    return Score.read(uri)

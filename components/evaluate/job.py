"""The job that scores a model on the test split."""

from jax.sharding import Mesh

from tpuflow.components.engine import hosts
from tpuflow.components.engine.loading import load_model
from tpuflow.components.evaluate.measure import Measurer
from tpuflow.components.evaluate.scores import Score, score_uri
from tpuflow.components.handoffs import Run
from tpuflow.components.launch.job import Job
from tpuflow.components.registry import Model
from tpuflow.core import reuse
from tpuflow.core.dataset import Blocks, Dataset
from tpuflow.models.contracts import Measures


def work(job: Job, mesh: Mesh) -> None:
    assert job.model
    score_model(job.run, job.model, Dataset.read(job.dataset), mesh)


def score_model(run: Run, model: Model, dataset: Dataset, mesh: Mesh) -> Measures:
    uri = score_uri(run, model, dataset)
    # Another run may store it between two hosts' looks.
    if hosts.from_leader(bool(reuse.find(Score, uri))):
        return Score.read(uri).measures
    network, weights = load_model(model, mesh, run.settings.compute_dtype)
    measurer = Measurer(network, run.settings.inference_batch_size)
    measures = measurer.measure(weights, Blocks(run.layout, dataset.splits["test"]))
    hosts.on_leader("scoring", lambda: Score(execution=run.execution, measures=measures).write(uri))
    return measures

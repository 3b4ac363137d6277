"""Stored scores on the test split, so that no model is measured twice on the same rows."""

from tpuflow.core import user_code
from tpuflow.core.manifests import Manifest, Record
from tpuflow.models import answer_metrics
from tpuflow.models.catalogue import task_entry
from tpuflow.models.contracts import Measures
from tpuflow.runs import reuse
from tpuflow.runs.artifacts import Run
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.diagnosis import Diagnosis
from tpuflow.runs.registry import Model


class Scored(Record):
    measures: Measures
    without: dict[int, dict[str, float]] = {}  # the metrics if one fold of the rows is left out
    only_for: str = ""  # the one metric for which a guess is a baseline

    def metrics_without(self, fold: int) -> dict[str, float]:
        return self.without.get(fold, self.measures.metrics)


class Score(Scored, Manifest):
    FORMAT = "score"

    execution: str
    rows: int
    guesses: dict[str, Scored] = {}
    metric: str = ""  # that suits the model's data, if not the task's first
    diagnosis: Diagnosis = Diagnosis()


def score_uri(run: Run, model: Model, dataset: Dataset, at_start: bool = False) -> str:
    """`at_start` stands for the weights that this model's training began with."""
    precision = run.settings.for_job("evaluate").compute_dtype
    rows, task = list(map(dataset.identity, ("train", "test"))), run.own_code.get("task")
    start = (
        run.pretrained and run.pretrained.identity,
        run.settings.train.seed,
        run.own_code,
        model.spec,
    )
    which = start if at_start else model.identity
    together = task_entry(model.spec.task).couples_rows and run.settings.inference_batch_size
    asked = precision, together, run.settings.evaluate.by, run.settings.task_options
    metrics = answer_metrics.asked(settings := run.settings)
    own = [user_code.fingerprint(it, answer_metrics.KEY) for it in metrics.values() if ":" in it]
    answers = metrics and (
        metrics,
        own,
        settings.evaluate.max_documents,
        settings.predict.max_new_tokens,
    )
    return run.result("scores", reuse.key(run.code, task, which, rows, asked, answers))

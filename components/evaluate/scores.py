"""Stored scores on the test split, so that no model is measured twice on the same rows."""

from tpuflow.components.handoffs import Run
from tpuflow.components.registry import Model
from tpuflow.core import reuse
from tpuflow.core.dataset import Dataset
from tpuflow.core.manifests import Manifest
from tpuflow.models.contracts import Measures


class Score(Manifest):
    FORMAT = "score"

    execution: str
    measures: Measures


def score_uri(run: Run, model: Model, dataset: Dataset) -> str:
    precision = run.settings.for_job("evaluate").compute_dtype
    rows, task = dataset.identity("test"), run.own_code.get("task")
    return run.result("scores", reuse.key(run.code, task, model.identity, rows, precision))

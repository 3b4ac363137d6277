"""What the pipelines hand to one that nests them."""

from typing import Any, NamedTuple

from kfp.dsl import HTML, Dataset, Metrics, Model


class Trained(NamedTuple):
    model: Model
    metrics: Metrics
    metric: float
    promoted: bool
    outcome: str
    version: str
    predictions: Dataset
    report: HTML


class Swept(NamedTuple):
    model: Model
    metrics: Metrics
    metric: float
    promoted: bool
    outcome: str
    version: str
    report: HTML


class Predicted(NamedTuple):
    predictions: Dataset
    report: HTML


class Commanded(NamedTuple):
    output: str


def judged(evaluation: Any, promotion: Any) -> dict[str, Any]:
    """From the outputs of those two steps."""
    found = {name: evaluation[name] for name in ("metrics", "metric")}
    return found | {name: promotion[name] for name in ("promoted", "outcome", "version")}

"""The KFP face of the evaluate step."""

from typing import NamedTuple

from kfp.dsl import Artifact, ClassificationMetrics, Dataset, Input, Metrics, Model, Output


def evaluate(
    run: Input[Artifact],
    dataset: Input[Dataset],
    model: Input[Model],
    metrics: Output[Metrics],
    confusion: Output[ClassificationMetrics],
) -> NamedTuple("Outputs", [("metric", float), ("values", dict)]):  # type: ignore[valid-type]
    """Measures the model on every row of the test split.

    `metric` is the value of promote.metric, and `values` has all of them.
    """
    from tpuflow.components.step import step

    with step("evaluate", run.path):
        from tpuflow.components.evaluate import work
        from tpuflow.runs.artifacts import Exported, Prepared, Run

        current = Run.read(run.path)
        evaluated = work.evaluate(current, Prepared.read(dataset.path), Exported.read(model.path))
        evaluated.write(metrics.path)
        for name, value in evaluated.measures.metrics.items():
            metrics.log_metric(name, value)
        if matrix := evaluated.measures.confusion:
            confusion.log_confusion_matrix(list(matrix.classes), list(map(list, matrix.counts)))
        # The UI draws one curve: that of the positive class, or of the class that fares worst.
        for curve in list(evaluated.measures.curves.values())[:1]:
            points = curve.false_positive_rate, curve.recall, curve.thresholds
            confusion.log_roc_curve(*map(list, points))
        values = evaluated.measures.metrics
        return values.get(evaluated.metric, 0.0), dict(values)

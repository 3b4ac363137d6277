"""The KFP face of the evaluate step."""

from kfp.dsl import Artifact, ClassificationMetrics, Dataset, Input, Metrics, Model, Output


def evaluate(
    run: Input[Artifact],
    dataset: Input[Dataset],
    model: Input[Model],
    metrics: Output[Metrics],
    confusion: Output[ClassificationMetrics],
) -> None:
    """Measures the model on every row of the test split."""
    from tpuflow.components.step import step

    with step("evaluate"):
        from tpuflow.components.evaluate import work
        from tpuflow.runs.artifacts import Exported, Prepared, Run

        evaluated = work.evaluate(
            Run.read(run.path), Prepared.read(dataset.path), Exported.read(model.path)
        )
        evaluated.write(metrics.path)
        for name, value in evaluated.measures.metrics.items():
            metrics.log_metric(name, value)
        if matrix := evaluated.measures.confusion:
            confusion.log_confusion_matrix(list(matrix.classes), list(map(list, matrix.counts)))

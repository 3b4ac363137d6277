"""The KFP face of the report step."""

from kfp.dsl import HTML, Artifact, Dataset, Input, Metrics, Model, Output


# On a real Kubeflow, kfp builds an input from its annotation, and cannot if that has `| None`.
def report(
    run: Input[Artifact],
    dataset: Input[Dataset],
    report: Output[HTML],
    predictions: Input[Dataset] = None,
    training: Input[Artifact] = None,
    model: Input[Model] = None,
    metrics: Input[Metrics] = None,
    verdict: Input[Artifact] = None,
    trials: Input[Artifact] = None,
) -> None:
    """Writes the run's summary and its HTML report."""
    from tpuflow.components.step import step

    with step("report", run.path):
        from tpuflow.components.report import work
        from tpuflow.core import storage
        from tpuflow.runs import artifacts

        summary = work.report(
            artifacts.Run.read(run.path),
            artifacts.Prepared.read(dataset.path),
            artifacts.Predicted.read(predictions.path) if predictions else None,
            artifacts.Trained.read(training.path) if training else None,
            artifacts.Exported.read(model.path) if model else None,
            artifacts.Evaluated.read(metrics.path) if metrics else None,
            artifacts.Verdict.read(verdict.path) if verdict else None,
            artifacts.Swept.read(trials.path) if trials else None,
        )
        storage.copy(summary.report, report.path)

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

    with step("report"):
        from tpuflow.components import handoffs
        from tpuflow.components.report import work
        from tpuflow.core import storage

        summary = work.report(
            handoffs.Run.read(run.path),
            handoffs.Prepared.read(dataset.path),
            handoffs.Predicted.read(predictions.path) if predictions else None,
            handoffs.Trained.read(training.path) if training else None,
            handoffs.Exported.read(model.path) if model else None,
            handoffs.Evaluated.read(metrics.path) if metrics else None,
            handoffs.Verdict.read(verdict.path) if verdict else None,
            handoffs.Swept.read(trials.path) if trials else None,
        )
        storage.copy(summary.report, report.path)

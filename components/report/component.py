"""The KFP face of the report step."""

from kfp.dsl import HTML, Artifact, Dataset, Input, Metrics, Model, Output


def report(
    run: Input[Artifact],
    dataset: Input[Dataset],
    page: Output[HTML],
    predictions: Input[Dataset] = None,  # type: ignore[assignment]
    training: Input[Artifact] = None,  # type: ignore[assignment]
    model: Input[Model] = None,  # type: ignore[assignment]
    metrics: Input[Metrics] = None,  # type: ignore[assignment]
    verdict: Input[Artifact] = None,  # type: ignore[assignment]
    trials: Input[Artifact] = None,  # type: ignore[assignment]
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
        storage.copy(summary.report, page.path)

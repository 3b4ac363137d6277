"""The KFP face of the predict step."""

from kfp.dsl import Artifact, Dataset, Input, Model, Output


# On a real Kubeflow, kfp builds an input from its annotation, and cannot if that has `| None`.
def predict(
    run: Input[Artifact],
    dataset: Input[Dataset],
    predictions: Output[Dataset],
    model: Input[Model] = None,
    verdict: Input[Artifact] = None,
) -> None:
    """Predicts every row once, into Parquet. With a verdict, it waits for the promotion."""
    from tpuflow.components.step import step

    with step("predict", run.path):
        from tpuflow.components import metadata
        from tpuflow.components.predict import work
        from tpuflow.runs.artifacts import Exported, Prepared, Run, Verdict

        exported = Exported.read(model.path) if model else None
        judged = Verdict.read(verdict.path) if verdict else None
        current = Run.read(run.path)
        predicted = work.predict(current, Prepared.read(dataset.path), exported, judged)
        predicted.write(predictions.path)
        about = {"rows": predicted.rows, "version": predicted.model.rpartition("/")[2]}
        metadata.describe(predictions, current, predicted.uri, model=predicted.model, **about)

"""The KFP face of the checkpoint step."""

from kfp.dsl import Artifact, Input, Model, Output


def checkpoint(run: Input[Artifact], training: Input[Artifact], model: Output[Model]) -> None:
    """Exports the checkpoint that is best on validation as a self-contained model."""
    from tpuflow.components.step import step

    with step("checkpoint", run.path):
        from tpuflow.checkpoints.export import export
        from tpuflow.components import metadata
        from tpuflow.runs.artifacts import Run, Trained

        exported = export(current := Run.read(run.path), Trained.read(training.path))
        exported.write(model.path)
        metadata.describe_model(model, current, exported)

"""The KFP face of the train step."""

from kfp.dsl import Artifact, Dataset, Input, Output


def train(run: Input[Artifact], dataset: Input[Dataset], training: Output[Artifact]) -> None:
    """Trains on the accelerator, going on from the run's latest checkpoint."""
    from tpuflow.components.step import step

    with step("train", run.path):
        from tpuflow.components import metadata
        from tpuflow.launch.training import train as launch_training
        from tpuflow.runs.artifacts import Prepared, Run

        trained = launch_training(current := Run.read(run.path), Prepared.read(dataset.path))
        trained.write(training.path)
        metadata.describe(training, current, current.uri("checkpoints"), steps=trained.steps)

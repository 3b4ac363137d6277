"""The KFP faces of a sweep's steps."""

from kfp.dsl import Artifact, Dataset, Input, Model, Output


def trials(run: Input[Artifact], dataset: Input[Dataset]) -> list:
    """Lists the trials, once the data is prepared."""
    from tpuflow.components.step import step

    with step("list-trials", run.path):
        from tpuflow.components.sweep import work
        from tpuflow.runs.artifacts import Run

        return work.numbers(Run.read(run.path))


def trial(run: Input[Artifact], number: str) -> None:
    """Trains one trial, as a run of its own. If that fails, it records why."""
    from tpuflow.components.step import step

    with step(f"train-trial {number}", run.path):
        from tpuflow.components.sweep import work
        from tpuflow.runs.artifacts import Run

        work.run_trial(Run.read(run.path), int(number))


def pick(
    run: Input[Artifact],
    table: Output[Artifact],
    best_run: Output[Artifact],
    best_dataset: Output[Dataset],
    training: Output[Artifact],
    model: Output[Model],
) -> None:
    """Picks the trial that is best on validation."""
    from tpuflow.components.step import step

    with step("pick-best-trial", run.path):
        from tpuflow.components import metadata
        from tpuflow.components.sweep import work
        from tpuflow.runs.artifacts import Run

        results = work.pick(Run.read(run.path))
        outputs = (table, best_run, best_dataset, training, model)
        for result, output in zip(results, outputs, strict=True):
            result.write(output.path)
        metadata.describe_model(model, results[1], results[4])

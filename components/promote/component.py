"""The KFP face of the promote step."""

from kfp.dsl import Artifact, Dataset, Input, Metrics, Model, Output


def promote(
    run: Input[Artifact],
    dataset: Input[Dataset],
    model: Input[Model],
    metrics: Input[Metrics],
    verdict: Output[Artifact],
) -> None:
    """Makes the model the champion if it beats the threshold, its baseline and the present one."""
    from tpuflow.components.step import step

    with step("promote"):
        from tpuflow.components.promote import work
        from tpuflow.runs.artifacts import Evaluated, Exported, Prepared, Run

        decided = work.promote(
            Run.read(run.path),
            Prepared.read(dataset.path),
            Exported.read(model.path),
            Evaluated.read(metrics.path),
        )
        decided.write(verdict.path)
        verdict.metadata.update(promoted=decided.promoted, reason=decided.reason)

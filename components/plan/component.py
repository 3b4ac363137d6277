"""The KFP face of the plan step."""

from kfp.dsl import Artifact, Dataset, Input, Markdown, Output


def plan(
    run: Input[Artifact], dataset: Input[Dataset], planned: Output[Artifact], plan: Output[Markdown]
) -> None:
    """Checks with the TPU compiler that the run fits, and settles what its settings leave open.

    Later steps take `planned` as their run.
    """
    from tpuflow.components.step import step

    with step("plan", run.path):
        from tpuflow.components import metadata
        from tpuflow.core import storage
        from tpuflow.preflight import planning
        from tpuflow.runs.artifacts import Prepared, Run

        result = planning.plan(Run.read(run.path), Prepared.read(dataset.path))
        storage.write(plan.path, planning.as_markdown(result).encode())
        planning.go_ahead(result)
        result.write(planned.path)
        metadata.describe(planned, result, result.uri(), accelerator=result.settings.accelerator)

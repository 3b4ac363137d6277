"""The KFP face of the plan step."""

from kfp.dsl import Artifact, Dataset, Input, Markdown, Output


def plan(
    run: Input[Artifact], dataset: Input[Dataset], planned: Output[Artifact], plan: Output[Markdown]
) -> None:
    """Checks with the TPU compiler that the run fits, and settles what its settings leave open.

    Later steps take `planned` as their run.
    """
    from tpuflow.components.step import step

    with step("plan"):
        from tpuflow.components.plan import work
        from tpuflow.core import storage
        from tpuflow.runs.artifacts import Prepared, Run

        result = work.plan(Run.read(run.path), Prepared.read(dataset.path))
        storage.write(plan.path, work.as_markdown(result).encode())
        work.go_ahead(result)
        result.write(planned.path)

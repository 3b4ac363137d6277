"""The KFP face of the prepare step."""

from kfp.dsl import Artifact, Dataset, Input, Output


def prepare(run: Input[Artifact], dataset: Output[Dataset]) -> None:
    """Decodes the sources into Parquet shards, unless that has been done."""
    from tpuflow.components.step import step

    with step("prepare"):
        from tpuflow.components.handoffs import Run
        from tpuflow.components.prepare import work

        prepared = work.prepare(Run.read(run.path))
        prepared.write(dataset.path)
        dataset.metadata.update({f"{split}_rows": n for split, n in prepared.rows.items()})

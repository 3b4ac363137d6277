"""The KFP faces of the prepare step, and of the two that fan it out."""

from kfp.dsl import Artifact, Dataset, Input, Output


def prepare(run: Input[Artifact], dataset: Output[Dataset]) -> None:
    """Decodes the sources into Parquet shards, unless that has been done."""
    from tpuflow.components.step import step

    with step("prepare", run.path):
        from tpuflow.components import metadata
        from tpuflow.preflight import preparation
        from tpuflow.runs.artifacts import Run
        from tpuflow.runs.statistics import measures

        prepared = preparation.prepare(current := Run.read(run.path))
        prepared.write(dataset.path)
        rows = {f"{split}_rows": count for split, count in prepared.rows.items()}
        location = prepared.dataset or prepared.to_predict
        metadata.describe(dataset, current, location, drift=measures(prepared.drift), **rows)


def divide(run: Input[Artifact]) -> list:
    """Finds how many tasks the data that is not yet prepared is worth."""
    from tpuflow.components.step import step

    with step("find-unprepared-data", run.path):
        from tpuflow.components.prepare import fanning
        from tpuflow.runs.artifacts import Run

        return fanning.shares(Run.read(run.path))


def shard(run: Input[Artifact], share: str) -> None:
    """Prepares one share of the data, such as 2/4."""
    from tpuflow.components.step import step

    with step(f"prepare-share {share}", run.path):
        from tpuflow.components.prepare import fanning
        from tpuflow.runs.artifacts import Run

        fanning.prepare_share(Run.read(run.path), share)

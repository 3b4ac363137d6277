"""The KFP faces of the prepare step, and of the two that fan it out."""

from kfp.dsl import Artifact, Dataset, Input, Output


def prepare(run: Input[Artifact], dataset: Output[Dataset]) -> None:
    """Decodes the sources into Parquet shards, unless that has been done."""
    from tpuflow.components.step import step

    with step("prepare"):
        from tpuflow.preflight import preparation
        from tpuflow.runs.artifacts import Run

        prepared = preparation.prepare(Run.read(run.path))
        prepared.write(dataset.path)
        dataset.metadata.update({f"{split}_rows": n for split, n in prepared.rows.items()})


def divide(run: Input[Artifact]) -> list:
    """Finds how many tasks the data that is not yet prepared is worth."""
    from tpuflow.components.step import step

    with step("find-unprepared-data"):
        from tpuflow.components.prepare import fanning
        from tpuflow.runs.artifacts import Run

        return fanning.shares(Run.read(run.path))


def shard(run: Input[Artifact], share: str) -> None:
    """Prepares one share of the data, such as 2/4."""
    from tpuflow.components.step import step

    with step(f"prepare-share {share}"):
        from tpuflow.components.prepare import fanning
        from tpuflow.runs.artifacts import Run

        fanning.prepare_share(Run.read(run.path), share)

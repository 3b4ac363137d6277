"""The KFP face of the promote step."""

from typing import NamedTuple

from kfp.dsl import Artifact, Dataset, Input, Metrics, Model, Output


def promote(
    run: Input[Artifact],
    dataset: Input[Dataset],
    model: Input[Model],
    metrics: Input[Metrics],
    verdict: Output[Artifact],
) -> NamedTuple("Outputs", [("promoted", bool), ("outcome", str), ("version", str)]):  # type: ignore[valid-type]
    """Makes the model the champion if it beats the threshold, its baseline and the present one.

    `outcome` is promoted, candidate or rejected.
    """
    from tpuflow.components.step import step

    with step("promote", run.path):
        from tpuflow.components import metadata
        from tpuflow.components.promote import work
        from tpuflow.runs.artifacts import Evaluated, Exported, Prepared, Run

        current, exported = Run.read(run.path), Exported.read(model.path)
        evaluated = Evaluated.read(metrics.path)
        decided = work.promote(current, Prepared.read(dataset.path), exported, evaluated)
        work.tell_of(current, exported, evaluated, decided)
        decided.write(verdict.path)
        version = exported.uri.rpartition("/")[2]
        about = {"promoted": decided.promoted, "outcome": decided.outcome, "reason": decided.reason}
        about |= {"version": version, "metrics": dict(evaluated.measures.metrics)}
        metadata.describe(verdict, current, exported.uri, **about)
        return decided.promoted, decided.outcome, version

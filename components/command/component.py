"""The KFP face of the command step."""

from kfp.dsl import Artifact, Input


def command(run: Input[Artifact]) -> str:
    """Runs the setting `command` on every host of the accelerator, and gives its output's URI."""
    from tpuflow.components.step import step

    with step("command", run.path):
        from tpuflow.components.command import work
        from tpuflow.runs.artifacts import Run

        return work.command(Run.read(run.path)).output

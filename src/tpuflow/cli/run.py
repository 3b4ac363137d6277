"""`tpuflow run`."""

from typing import Annotated

import typer

from tpuflow.backends.display import describe
from tpuflow.backends.foreground import run
from tpuflow.cli import options


def run_command(
    config: options.Config,
    pipeline: options.Pipeline = "train",
    run_id: options.RunId = "",
    date: options.Date = "",
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Play the accelerator with CPU processes.")
    ] = False,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Compile a pipeline and execute its YAML on this machine."""
    summary = run(config, pipeline, run_id, assignments or (), date=date, rehearse=rehearse)
    options.show(summary.model_dump(mode="json"), describe(summary), as_json)

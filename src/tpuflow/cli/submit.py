"""`tpuflow submit` and `tpuflow upload`."""

import dataclasses
from typing import Annotated

import typer

import tpuflow
from tpuflow.cli import options, runs


def submit_command(
    config: options.Config,
    target: options.Target = "",
    pipeline: options.Pipeline = "train",
    run_id: options.RunId = "",
    date: options.Date = "",
    wait: Annotated[bool, typer.Option("--wait", help="Follow the run to its end.")] = False,
    dry_run: options.DryRun = False,
    skip_checks: Annotated[
        bool, typer.Option("--skip-checks", help="Leave out the checks of `tpuflow doctor`.")
    ] = False,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Start a run on Kubeflow or Vertex AI."""
    client = tpuflow.Client(config, target, assignments or ())
    if dry_run:
        options.show_document(client.preview(pipeline, run_id, date=date), as_json)
        return
    run = client.submit(pipeline, run_id, date=date, skip_checks=skip_checks)
    if wait:
        typer.echo(f"Started {run.run_id}: {run.link}", err=True)
        runs.follow(client, run.id, as_json)
    else:
        runs.show_run(run, as_json)


def upload_command(
    config: options.Config,
    target: options.Target = "",
    pipeline: options.Pipeline = "train",
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Upload a pipeline, so that runs can be started from the UI."""
    upload = tpuflow.Client(config, target, assignments or ()).upload(pipeline)
    options.show(dataclasses.asdict(upload), f"Uploaded {upload.version}: {upload.link}", as_json)

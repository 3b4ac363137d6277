"""`tpuflow runs`: list, show, compare and cancel them, and read their logs."""

import dataclasses
from typing import Annotated, Any

import typer

import tpuflow
from tpuflow.backends.contract import RemoteRun
from tpuflow.cli import local_runs, options

app = typer.Typer(
    help="Look at runs, here or on a platform, and cancel them.", no_args_is_help=True
)
Id = Annotated[str, typer.Argument(metavar="ID", help="A run id, or the platform's id.")]


@app.command("list")
def list_command(
    config: options.Config,
    target: options.Place = "",
    limit: Annotated[int, typer.Option(min=1, help="How many, from the newest.")] = 20,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """List the latest runs."""
    if options.is_local(config, target, assignments):
        return local_runs.show_list(options.opened(config, assignments), limit, as_json)
    runs = tpuflow.Client(config, target, assignments or ()).runs(limit)
    rows = [(run.run_id, run.state, run.created, run.link) for run in runs]
    options.show_table({"runs": list(map(_fields, runs))}, rows, as_json)


@app.command("show")
def show_command(
    config: options.Config,
    run_id: Id,
    target: options.Place = "",
    wait: Annotated[bool, typer.Option("--wait", help="Follow the run to its end.")] = False,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Show a run and its steps."""
    if options.is_local(config, target, assignments):
        return local_runs.show_one(options.opened(config, assignments), run_id, wait, as_json)
    client = tpuflow.Client(config, target, assignments or ())
    if wait:
        follow(client, run_id, as_json)
    else:
        show_run(client.run(run_id), as_json)


@app.command("logs")
def logs_command(
    config: options.Config,
    run_id: Id,
    target: options.Place = "",
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Print what a run has printed."""
    if options.is_local(config, target, assignments):
        log = local_runs.log(options.opened(config, assignments), run_id)
    else:
        log = tpuflow.Client(config, target, assignments or ()).logs(run_id)
    options.show({"run_id": run_id, "log": log}, "" if as_json else log.rstrip(), as_json)


@app.command("compare")
def compare_command(
    config: options.Config,
    run_ids: Annotated[list[str], typer.Argument(metavar="ID...", help="Two or more run ids.")],
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Set runs' results side by side, with the settings in which they differ."""
    local_runs.show_comparison(options.opened(config, assignments), run_ids, as_json)


@app.command("cancel")
def cancel_command(
    config: options.Config,
    run_id: Id,
    target: options.Target = "",
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Stop a run and free its chips."""
    show_run(tpuflow.Client(config, target, assignments or ()).cancel(run_id), as_json)


def follow(client: "tpuflow.Client", run_id: str, as_json: bool) -> None:
    try:
        run = client.wait(run_id)
    except KeyboardInterrupt:
        raise tpuflow.TpuflowError(
            "Stopped following. The run goes on, and `tpuflow runs cancel` ends it."
        ) from None
    show_run(run, as_json)
    if run.state != "succeeded":
        raise typer.Exit(1)


def show_run(run: RemoteRun, as_json: bool) -> None:
    rows = [("run id", run.run_id), ("state", run.state)]
    rows += [
        (f"step {name}", state)
        for name, state in run.steps.items()
        if not (run.ended and state == "pending")
    ]
    rows += [("error", run.error)] if run.error else []
    rows += [("waiting for", run.waiting_for)] if run.waiting_for else []
    if run.state == "succeeded":
        rows.append(("results", f"{run.storage}/runs/{run.run_id}/summary.json"))
    rows += [("to go on", run.advice)] if run.advice else []
    options.show_table(_fields(run), [*rows, ("link", run.link)], as_json)


def _fields(run: RemoteRun) -> dict[str, Any]:
    """A key `error` means a failure, in every command's JSON."""
    optional = ("error", "advice", "waiting_for")
    return {k: value for k, value in dataclasses.asdict(run).items() if value or k not in optional}

"""`tpuflow backfill`."""

import contextlib
import signal
from typing import Annotated

import typer

import tpuflow
from tpuflow.cli import options
from tpuflow.config.settings_file import load_settings


def backfill_command(
    config: options.Config,
    first: Annotated[str, typer.Option("--from", metavar="DATE", help="The first date.")],
    last: Annotated[str, typer.Option("--to", metavar="DATE", help="The last date.")],
    pipeline: options.Pipeline = "train",
    target: options.Place = "",
    parallel: Annotated[int, typer.Option(min=1, max=100, help="How many runs at once.")] = 1,
    run_id: Annotated[
        str, typer.Option(metavar="PREFIX", help="Starts the run ids. A new one does all again.")
    ] = "",
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Run a pipeline once for each date of a range. The same command again does what is left."""
    from tpuflow.backends.backfill import Here, OnPlatform, backfill, nights_of

    changes = assignments or []
    settings = load_settings(config, changes)
    nights = nights_of(settings, pipeline, first, last, run_id)
    with contextlib.ExitStack() as stack:
        runner: Here | OnPlatform
        if options.is_local(config, target, changes):
            runner = Here(settings, config, pipeline, changes)
            stack.callback(runner.stop)
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
                    signal.signal(number, signal.default_int_handler)
        else:
            runner = OnPlatform(tpuflow.Client(config, target, changes), pipeline)
        nights = backfill(nights, runner, parallel)
    failed = [night.date for night in nights if night.state != "succeeded"]
    said = f"These dates failed: {', '.join(failed)}. The same command tries them again."
    runs = [{k: v for k, v in night._asdict().items() if v or k != "error"} for night in nights]
    rows = [(night.date, night.run_id, night.state) for night in nights]
    options.show_table({"runs": runs} | ({"error": said} if failed else {}), rows, as_json)
    if failed:
        typer.echo(f"Error: {said}", err=True)
        raise typer.Exit(1)

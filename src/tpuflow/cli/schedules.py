"""`tpuflow schedule`, and `tpuflow schedules`: list, pause, resume and delete."""

import dataclasses
import datetime
import itertools
from typing import Annotated

import typer

import tpuflow
from tpuflow.backends import cron as crons
from tpuflow.backends.contract import Schedule
from tpuflow.cli import options
from tpuflow.config.settings_file import load_settings

app = typer.Typer(help="List, pause, resume and delete schedules.", no_args_is_help=True)


def schedule_command(
    config: options.Config,
    cron: Annotated[str, typer.Option(help="Minute, hour, day, month and weekday: '0 3 * * *'.")],
    target: options.Target = "",
    timezone: Annotated[
        str, typer.Option(metavar="ZONE", help="Such as Europe/London. By default the setting.")
    ] = "",
    pipeline: options.Pipeline = "train",
    dry_run: options.DryRun = False,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Run a pipeline again and again. Repeating the command updates its one schedule."""
    client = tpuflow.Client(config, target, assignments or ())
    timezone = timezone or load_settings(config, assignments or ()).timezone
    firings = crons.parse(cron, timezone).firings(datetime.datetime.now(datetime.UTC))
    upcoming = {"next": [moment.isoformat() for moment in itertools.islice(firings, 3)]}
    if dry_run:
        options.show_document(client.preview_schedule(cron, timezone, pipeline) | upcoming, as_json)
        return
    schedule = client.schedule(cron, timezone, pipeline)
    heading = "It is paused. Once resumed, it fires at" if schedule.paused else "It fires next at"
    text = "\n  ".join(
        [f"Scheduled {schedule.name}: {schedule.link}\n{heading}", *upcoming["next"]]
    )
    options.show(dataclasses.asdict(schedule) | upcoming, text, as_json)


@app.command("list")
def list_command(
    config: options.Config,
    target: options.Target = "",
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """List the schedules of a settings file's pipelines."""
    found = tpuflow.Client(config, target, assignments or ()).schedules()
    result = {"schedules": list(map(dataclasses.asdict, found))}
    options.show_table(result, list(map(_row, found)), as_json)


def _row(schedule: Schedule) -> tuple[str, ...]:
    state = "paused" if schedule.paused else "active"
    return schedule.name, schedule.cron, schedule.timezone, state, schedule.link


def _add_change(verb: str, done: str, description: str) -> None:
    @app.command(verb, help=description)
    def command(
        config: options.Config,
        target: options.Target = "",
        pipeline: options.Pipeline = "train",
        assignments: options.Assignments = None,
        as_json: options.Json = False,
    ) -> None:
        client = tpuflow.Client(config, target, assignments or ())
        schedule = getattr(client, f"{verb}_schedule")(pipeline)
        options.show(dataclasses.asdict(schedule), f"{done} {schedule.name}", as_json)


_add_change("pause", "Paused", "Stop a schedule from starting runs.")
_add_change("resume", "Resumed", "Let it start runs again, without making up those it missed.")
_add_change("delete", "Deleted", "Delete a schedule.")

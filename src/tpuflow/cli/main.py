"""The `tpuflow` command."""

import json
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import tpuflow
from tpuflow.cli import checkpoints, data, models, runs, schedules
from tpuflow.cli.backfill import backfill_command
from tpuflow.cli.clean import clean_command
from tpuflow.cli.compile import compile_command
from tpuflow.cli.doctor import doctor_command
from tpuflow.cli.export import export_checkpoint_command, export_command
from tpuflow.cli.image import image_command
from tpuflow.cli.init import init_command
from tpuflow.cli.plan import plan_command
from tpuflow.cli.run import run_command
from tpuflow.cli.schema import schema_command
from tpuflow.cli.serve import serve_command
from tpuflow.cli.submit import submit_command, upload_command
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.core.failure import Failure
from tpuflow.core.progress import printable

_CTRL_C = 130  # as Typer reports it
_UsageError: Any = typer.BadParameter.__base__  # for which it has no public name

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("init")(init_command)
app.command("run")(run_command)
app.command("plan")(plan_command)
app.command("compile")(compile_command)
app.command("image")(image_command)
app.command("doctor")(doctor_command)
app.command("upload")(upload_command)
app.command("submit")(submit_command)
app.command("schedule")(schedules.schedule_command)
app.command("backfill")(backfill_command)
app.command("serve")(serve_command)
app.command("export")(export_command)
checkpoints.app.command("export")(export_checkpoint_command)
app.command("clean")(clean_command)
app.command("schema")(schema_command)
app.add_typer(checkpoints.app, name="checkpoints")
app.add_typer(data.app, name="data")
app.add_typer(models.app, name="models")
app.add_typer(runs.app, name="runs")
app.add_typer(schedules.app, name="schedules")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"tpuflow {tpuflow.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Kubeflow pipelines that train, check and run Flax models on Cloud TPUs."""


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        status = app(arguments, prog_name="tpuflow", standalone_mode=False)
    except (TpuflowError, OSError) as error:
        message, status = Failure.of(error).message, 2 if isinstance(error, InputError) else 1
        typer.echo(f"Error: {printable(message)}", err=True)
    except _UsageError as error:
        message, status = error.format_message(), error.exit_code
        error.show()
    else:
        if status != _CTRL_C:
            sys.exit(status)
        message, status = "Stopped.", 1
        typer.echo(message, err=True)
    if "--json" in arguments:
        typer.echo(json.dumps({"error": message}))
    sys.exit(status)

"""`tpuflow run`."""

import signal
import threading
from typing import Annotated

import typer

from tpuflow.backends import local
from tpuflow.cli import options
from tpuflow.cli.display import Display, describe
from tpuflow.config.attached import attached_tpu
from tpuflow.config.run_form import new_run_id
from tpuflow.config.settings_file import load_settings
from tpuflow.core.errors import TpuflowError


def run_command(
    config: options.Config,
    pipeline: options.Pipeline = "train",
    run_id: options.RunId = "",
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Play the accelerator with CPU processes.")
    ] = False,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Compile a pipeline and execute its YAML on this machine."""
    settings = load_settings(config, assignments or (), "" if rehearse else attached_tpu())
    run_id = run_id or new_run_id()
    stop = threading.Event()

    def ask_to_stop(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, ask_to_stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, ask_to_stop)
    place = f"CPUs, which rehearse {settings.accelerator}" if rehearse else settings.accelerator
    try:
        with Display(f"{settings.name}: {pipeline} run {run_id} on {place}") as shown:
            summary = local.run(
                settings,
                pipeline,
                run_id,
                rehearse=rehearse,
                code_folder=config.absolute().parent,
                on_event=shown.show,
                stop=stop,
            )
    except KeyboardInterrupt:
        raise TpuflowError(f"Stopped. To go on, run again with --run-id {run_id}") from None
    options.show(summary.model_dump(mode="json"), describe(summary), as_json)

"""`tpuflow.run`: a local run that shows its progress, and saves when it is interrupted."""

import contextlib
import datetime
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from tpuflow.backends import local
from tpuflow.backends.display import Display
from tpuflow.config.attached import attached_tpu
from tpuflow.config.overrides import split
from tpuflow.config.run_form import new_run_id
from tpuflow.config.settings_file import load_settings
from tpuflow.core.errors import TpuflowError
from tpuflow.runs.summary import Summary


def run(
    config: str | os.PathLike[str],
    pipeline: str = "train",
    run_id: str = "",
    overrides: Sequence[str] = (),
    *,
    date: str | datetime.date = "",
    rehearse: bool = False,
) -> Summary:
    """Do what `tpuflow run` does, and return the fields of its `--json` as attributes.

    `overrides` are as those of `--set`, such as `["train.steps=100"]`.
    """
    config, run_id = Path(config), run_id or new_run_id()
    overrides = split(overrides) if isinstance(overrides, str) else overrides
    settings = load_settings(config, overrides, "" if rehearse else attached_tpu())
    place = f"CPUs, which rehearse {settings.accelerator}" if rehearse else settings.accelerator
    title = f"{settings.name}: {pipeline} run {run_id} on {place}"
    try:
        with _stopping() as stop, Display(title) as shown:
            return local.run(
                settings,
                pipeline,
                run_id,
                date=str(date),
                rehearse=rehearse,
                on_event=shown.show,
                stop=stop,
            )
    except KeyboardInterrupt:
        raise TpuflowError(f"Stopped. To go on, run again with --run-id {run_id}") from None


@contextlib.contextmanager
def _stopping() -> Iterator[threading.Event]:
    """A first signal sets the event, and a second Ctrl-C does not wait for the save."""
    stop = threading.Event()

    def ask_to_stop(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as stack:
        # Python lets only the main thread handle signals.
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, ask_to_stop))
        yield stop

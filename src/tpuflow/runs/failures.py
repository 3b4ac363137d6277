"""Keeps the error that ended a run."""

import contextlib

from tpuflow.core.errors import TpuflowError
from tpuflow.core.manifests import Manifest
from tpuflow.runs import notices, reuse, tracking
from tpuflow.runs.artifacts import Run


class RunError(Manifest):
    FORMAT = "error"

    step: str
    message: str
    is_cancelled: bool = False


def keep(run: Run, step: str, message: str, is_cancelled: bool = False) -> None:
    """It never raises, for the storage may be the very thing that has failed."""
    message = message.encode(errors="backslashreplace").decode()
    with contextlib.suppress(OSError, TpuflowError):
        RunError(step=step, message=message, is_cancelled=is_cancelled).write(_uri(run))
        notices.post(run, "failure", message, step=step)
        tracking.fail(run, message, is_cancelled)


def error_of(run: Run) -> RunError | None:
    """Of the last time that it was started."""
    return reuse.find(RunError, _uri(run))


def _uri(run: Run) -> str:
    return run.uri("failures", f"{run.execution}.json")

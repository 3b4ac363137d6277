"""What every step does around its work: it says that it runs, and fails with one message."""

import contextlib
import os
import sys
from collections.abc import Iterator

import tpuflow
from tpuflow.core import lifeline, progress
from tpuflow.core.errors import Interrupted, TpuflowError
from tpuflow.core.failure import Explanation, Failure
from tpuflow.core.service_calls import ServiceError
from tpuflow.core.version import VERSION_VARIABLE, check_version


@contextlib.contextmanager
def step(name: str, run_file: str = "") -> Iterator[None]:
    """A failure is kept with the run that `run_file` holds."""
    os.environ["JAX_PLATFORMS"] = "cpu"  # accelerators are for workers, which are told so
    lifeline.follow()
    progress.emit("step", name)
    try:
        check_version(os.environ.get(VERSION_VARIABLE, tpuflow.__version__))
        yield
    except Exception as error:
        sys.exit(_report(name, error, run_file))


def _report(name: str, error: Exception, run_file: str) -> int:
    """Return the exit status."""
    from tpuflow.config import targets
    from tpuflow.core.outages import is_loss
    from tpuflow.launch import platforms

    failure = Failure.of(error)
    if run_file:
        _keep(name, failure, run_file)
    if not (target := targets.current_target()):
        progress.emit("failure", failure.message, exit_status=failure.exit_status)
        return failure.exit_status
    is_outage = failure.may_pass if isinstance(error, ServiceError) else is_loss(error)
    cause = failure.message
    if target == "kubeflow" and "Unable to locate credentials" in cause:
        cause += " A step has none of your own credentials: name a secret in kubeflow.secrets."
    explanation = Explanation(name, cause, failure.may_pass or is_outage)
    progress.note(explanation.text())
    with contextlib.suppress(OSError):  # the log has it too
        platforms.platform(target).record_failure(explanation)
    # After an outage of storage or of the platform's API, the step's shell starts it again.
    return Interrupted.exit_status if is_outage else failure.exit_status


def _keep(name: str, failure: Failure, run_file: str) -> None:
    from tpuflow.runs import failures
    from tpuflow.runs.artifacts import Run

    with contextlib.suppress(OSError, TpuflowError):
        failures.keep(Run.read(run_file), name, failure.message)

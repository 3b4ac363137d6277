"""What every step does around its work: it says that it runs, and fails with one message."""

import contextlib
import os
import sys
from collections.abc import Iterator

import tpuflow
from tpuflow.core import lifeline, progress
from tpuflow.core.failure import Failure

VERSION_VARIABLE = "TPUFLOW_COMPILED_BY"
IMAGE_VARIABLE = "TPUFLOW_IMAGE"
TARGET_VARIABLE = "TPUFLOW_TARGET"


@contextlib.contextmanager
def step(name: str) -> Iterator[None]:
    os.environ["JAX_PLATFORMS"] = "cpu"  # accelerators are for workers, which are told so
    lifeline.follow()
    progress.emit("step", name)
    compiled_by = os.environ.get(VERSION_VARIABLE, tpuflow.__version__)
    if compiled_by != tpuflow.__version__:
        progress.note(
            f"Warning: tpuflow {compiled_by} compiled this pipeline, but the image holds "
            f"{tpuflow.__version__}. Build the image again, or compile with its version."
        )
    try:
        yield
    except Exception as error:
        failure = Failure.of(error)
        progress.emit("failure", failure.message, exit_status=failure.exit_status)
        sys.exit(failure.exit_status)

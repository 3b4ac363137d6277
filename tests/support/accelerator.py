"""Finds what `pytest -m accelerator` runs on. It imports no JAX, whose platform depends on it."""

import os

import pytest

from tpuflow.config import hardware
from tpuflow.config.attached import attached_tpu
from tpuflow.core.errors import InputError

VARIABLE = "TPUFLOW_TEST_ACCELERATOR"


def under_test():
    if not (name := os.environ.get(VARIABLE) or attached_tpu()):
        raise pytest.UsageError(
            f"This machine has no TPU. Name its GPUs, as in {VARIABLE}=h100-1, or rehearse with "
            f"{VARIABLE}=cpu-2."
        )
    try:
        found = hardware.accelerator(name)
    except InputError as error:
        raise pytest.UsageError(f"{VARIABLE}: {error}") from None
    if found.hosts > 1:
        raise pytest.UsageError(f"{VARIABLE}: {name} has several hosts. These tests run on one.")
    return found

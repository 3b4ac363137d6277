"""Refuses to run what another version of tpuflow has compiled or launched."""

import tpuflow
from tpuflow.core.errors import InputError

VERSION_VARIABLE = "TPUFLOW_COMPILED_BY"
OTHER_VERSION = (
    "image: holds tpuflow {held}, but tpuflow {needed} compiled this pipeline. With one version, "
    "run `tpuflow image`, and then submit, upload or schedule the pipeline again."
)


def check_version(needed: str) -> None:
    if needed != tpuflow.__version__:
        raise InputError(OTHER_VERSION.format(held=tpuflow.__version__, needed=needed))

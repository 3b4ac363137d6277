"""Libraries that only some tasks need."""

import importlib
from typing import Any

from tpuflow.core.errors import InputError


def imported(module: str, extra: str, who: str = "data.source: reading it") -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != (library := module.partition(".")[0]):
            raise
        raise InputError(
            f"{who} needs {library}. Install tpuflow's extra `{extra}`, and for "
            f"an image list {library} in the requirements.txt of `tpuflow image --code`."
        ) from None

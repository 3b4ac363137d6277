"""The graphs of the pipelines. `load` gives one to nest in a pipeline of your own."""

import os
from collections.abc import Iterable
from typing import Any

__all__ = ["load"]


def load(
    config: str | os.PathLike[str],
    pipeline: str = "train",
    target: str = "kubeflow",
    overrides: Iterable[str] = (),
) -> Any:
    """Return a KFP pipeline that takes the run form's fields, or `data`, and has outputs."""
    from tpuflow.config.settings_file import load_settings
    from tpuflow.pipelines.assembly import Assembly, Nestable
    from tpuflow.preflight import checks

    checks.check_pipeline(pipeline)
    checks.check_compilable(settings := load_settings(config, overrides))
    return Nestable(Assembly(settings, pipeline, target))

"""The part of every graph that prepares the data."""

from typing import Any

from kfp import dsl

from tpuflow.components.library import Components
from tpuflow.config.settings import Settings


def prepared(use: Components, run: Any, settings: Settings) -> Any:
    """`prepare` does whatever the tasks before it have not, so it can also stand alone."""
    if settings.launch.prepare_tasks == 1:
        return use.prepare(run=run).output
    with dsl.ParallelFor(use.divide(run=run).output, name="prepare-in-parallel") as share:
        shards = use.shard(run=run, share=share)
    return use.prepare(run=run).after(shards).output

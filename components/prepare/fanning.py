"""Shares the parts of a source among pipeline tasks. The prepare step then joins them."""

from tpuflow.core import progress
from tpuflow.data import process_pool
from tpuflow.preflight.orders import main_order
from tpuflow.runs.artifacts import Run

TASK_BYTES = 2**30  # less is done sooner than another pod starts


def shares(run: Run) -> list[str]:
    """Such as `2/4`. At least one, for KFP cannot wait for an empty loop."""
    order, launch = main_order(run), run.settings.launch
    missing = [] if order.found() else process_pool.missing(order.open()[1])
    worth = min(
        launch.DEFAULT_PREPARE_TASKS, sum(found.part.size for found in missing) // TASK_BYTES
    )
    count = max(1, min(len(missing), launch.prepare_tasks or worth))
    progress.note(f"{len(missing):,} parts are to be prepared, by {count} tasks")
    return [f"{number}/{count}" for number in range(1, count + 1)]


def prepare_share(run: Run, share: str) -> None:
    order, (number, count) = main_order(run), map(int, share.split("/"))
    if not order.found():
        process_pool.prepare_parts(process_pool.missing(order.open()[1][number - 1 :: count]))

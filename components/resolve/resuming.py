"""Refuses to go on with a run under settings or data that would make it another run."""

from collections.abc import Iterator, Mapping
from typing import Any

from tpuflow.components.checkpoint.catalogue import checkpoints
from tpuflow.components.handoffs import Run
from tpuflow.core.errors import InputError

# The weights follow from these sections, apart from the keys after them.
FIXED_SECTIONS = {"task", "data", "model", "train"}
FREE_KEYS = (
    "data.source",  # its content is compared instead, so that it may move
    "data.manual_dir",
    "data.max_rejected_share",
    "train.steps",
    "train.log_every",
    "train.mesh",
)


def check_resumable(before: Run, now: Run) -> None:
    if before.pipeline != now.pipeline:
        raise InputError(
            f"run id: {now.run_id} is a run of the {before.pipeline} pipeline. Use a new run id."
        )
    if not (saved := checkpoints(now)):
        return
    old, new = (dict(_flat(r.settings.model_dump(include=FIXED_SECTIONS))) for r in (before, now))
    for key in sorted(old | new):
        if old.get(key) != new.get(key) and not key.startswith(FREE_KEYS):
            raise InputError(
                f"{key}: the run {now.run_id} was trained with {old.get(key)!r}, not "
                f"{new.get(key)!r}. Set it back to resume, or use a new run id."
            )
    if before.data_snapshot != now.data_snapshot:
        raise InputError(
            f"data.source: the data has changed since the run {now.run_id} began. Restore it to "
            "resume, or use a new run id."
        )
    if saved[-1].step > now.settings.train.steps:
        raise InputError(
            f"train.steps: the run {now.run_id} has already reached step {saved[-1].step}. "
            "Ask for at least that many, or use a new run id."
        )


def _flat(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value

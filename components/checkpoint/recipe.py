"""What a run's weights follow from, and so what must stay the same for it to go on."""

from collections.abc import Iterator, Mapping
from typing import Any

from tpuflow.components.handoffs import Run
from tpuflow.core.errors import InputError

Recipe = dict[str, Any]
FIXED_SECTIONS = {"task", "data", "model", "train"}
FREE_KEYS = (
    "data.manual_dir",
    "data.max_rejected_share",
    "train.steps",
    "train.log_every",
    "train.mesh",
)


def recipe_of(run: Run) -> Recipe:
    fixed = _flat(run.settings.model_dump(mode="json", include=FIXED_SECTIONS))
    recipe = {key: value for key, value in fixed if not key.startswith(FREE_KEYS)}
    return recipe | {"data.source": run.data_snapshot}  # its content, so that it may move


def check_same_recipe(before: Recipe, run: Run) -> None:
    now = recipe_of(run)
    # A setting that the earlier version of tpuflow lacked is no change, but a new option is.
    keys = {*before, *(key for key in now if key.startswith("model.options."))}
    for key in sorted(keys):
        if before.get(key) == now.get(key):
            continue
        if key == "data.source":
            raise InputError(
                f"data.source: the data has changed since the run {run.run_id} began. Restore it "
                "to resume, or use a new run id."
            )
        raise InputError(
            f"{key}: the run {run.run_id} was trained with {before.get(key)!r}, not "
            f"{now.get(key)!r}. Set it back to resume, or use a new run id."
        )


def _flat(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value

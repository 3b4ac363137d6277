"""What a run's weights follow from, and so what must stay the same for it to go on."""

from collections.abc import Iterator, Mapping
from typing import Any

from tpuflow.config.settings import Settings
from tpuflow.core.errors import InputError
from tpuflow.runs.artifacts import Run

Recipe = dict[str, Any]
FIXED_SECTIONS = {"task", "task_options", "data", "model", "train"}
FREE_KEYS = (
    "data.drift",
    "data.manual_dir",
    "data.max_rejected_share",
    "train.steps",
    "train.epochs",
    "train.patience",
    "train.log_every",
    "train.mesh",
    "train.remat",
    "train.accumulation",
    "train.profile",
)
_BY_CONTENT = {"data.source": "data", "data.tokenizer": "tokenizer"}


def recipe_of(run: Run) -> Recipe:
    settings = run.settings.with_derived_defaults()
    fixed = flat(settings.model_dump(mode="json", include=FIXED_SECTIONS))
    recipe = {key: value for key, value in fixed if not key.startswith(FREE_KEYS)}
    # By their content, so that they may move.
    frozen = {key: it for key, it in run.own_code.items() if key.startswith("frozen.")}
    data = settings.data
    recipe |= {f"data.splits.{split}": "" for split in data.splits.elsewhere}
    recipe |= {"data.mixture": [it.weight for it in data.mixture], "data.chat_template": ""}
    return recipe | frozen | {"data.source": run.data_snapshot, "data.tokenizer": run.tokenizer}


def changed_keys(before: Settings, now: Settings) -> list[str]:
    """Those that decide which model comes of a run, and whether it wins."""
    sections = FIXED_SECTIONS | {"sweep", "promote"}
    old, new = (dict(flat(it.model_dump(mode="json", include=sections))) for it in (before, now))
    free = (
        *set(FREE_KEYS) - {"train.steps", "train.epochs", "train.patience"},
        "promote.mode",
        "promote.by",
    )
    keys = (key for key in old | new if not key.startswith((*free, "sweep.parallel")))
    return sorted(key for key in keys if old.get(key) != new.get(key))


def check_same_recipe(before: Recipe, run: Run) -> None:
    now = recipe_of(run)
    # A setting that an earlier version of tpuflow lacked had what is now its default.
    before = dict(flat(Settings(name="").model_dump(mode="json"))) | before
    mappings = (
        "model.options.",
        "task_options.class_weights.",
        "train.optimizer_options.",
        "frozen.",
    )
    keys = {*now, *(key for key in before if key.startswith(mappings))}
    # One that is left to the data stays what it was.
    keys -= {key for key in ("train.batch_size",) if None in (before[key], now[key])}
    changed = [key for key in sorted(keys) if before.get(key) != now.get(key)]
    differences = [
        f"{key}: the {_BY_CONTENT[key]} has changed since the run {run.run_id} began."
        if key in _BY_CONTENT
        else f"{key}: the run {run.run_id} was trained with {before.get(key)!r}, not "
        f"{now.get(key)!r}."
        for key in changed
    ]
    if differences:
        raise InputError("\n".join([*differences, "Undo that to resume, or use a new run id."]))


def flat(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value

"""Settles `task_options` against the labels that the data has."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tpuflow.config.settings import Settings, TaskOptions
from tpuflow.core.errors import InputError, suggest
from tpuflow.core.schema import LOG_LOSSES, Preprocessing
from tpuflow.core.spellings import plain_label
from tpuflow.models.catalogue import TASKS, task_entry
from tpuflow.models.contracts import MAX_LISTED

RARE = 0.3  # of the share that a class would have if all were as common
# Once a champion has had a rare class. With one bound, a share near it would change the metric and
# the decisions from one night to the next.
STILL_RARE = 2 * RARE
USUAL_LEVELS = (0.1, 0.5, 0.9)


def has_rare_class(shares: Mapping[str, float], bound: float = RARE) -> bool:
    met = [share for share in shares.values() if share]
    return bool(met) and min(met) < bound / len(met)


def check_options(settings: Settings) -> None:
    """This much needs no data."""
    entry, options = task_entry(settings.task), settings.task_options
    for key in options.model_dump(exclude_defaults=True).keys() - set(entry.options):
        able = " or ".join(name for name, other in TASKS.items() if key in other.options)
        raise InputError(f"task_options.{key}: is for the task {able}. Remove it.")
    if options.quantiles and options.loss not in ("auto", "quantile"):
        raise InputError(f"task_options.quantiles: the loss {options.loss} has none. Remove one.")
    if len(labels := settings.data.labels) > 1 and not entry.takes_several_labels:
        raise InputError(
            f"data.label: {settings.task} learns one column. Set task to regress for several "
            "numbers, or to tag for several columns of yes and no."
        )
    if len(set(map(str.casefold, labels))) < len(labels):
        raise InputError("data.label: names a column twice. Remove one.")


def settled(settings: Settings, learnt: Preprocessing, had_rare_class: bool) -> Preprocessing:
    entry, options = task_entry(settings.task), settings.task_options
    if had_rare_class and not learnt.metric and has_rare_class(learnt.shares, STILL_RARE):
        metric = "pr_auc" if len(learnt.classes) == 2 else "macro_f1"
        learnt = learnt.model_copy(update={"metric": metric})
    changes: dict[str, Any] = {"k": options.k or learnt.k, "threshold": options.threshold}
    changes |= _of_loss(options, learnt) if "loss" in entry.options else {"loss": "squared"}
    changes |= _of_classes(options, learnt) if "positive" in entry.options else {}
    has_own_metrics = entry.extends and entry.metrics != TASKS[entry.extends].metrics
    suited = "pinball" if changes["loss"] == "quantile" else learnt.metric
    if has_own_metrics or suited not in entry.metrics:
        suited = ""
    changes["metric"] = (settings.promote.metric or suited) if suited or entry.learns_tags else ""
    if options.class_weights != "none" or options.threshold:
        _check_listed(options, learnt)
    return learnt.model_copy(update=changes)


def _check_listed(options: TaskOptions, learnt: Preprocessing) -> None:
    if len(learnt.classes) > MAX_LISTED:
        key = "threshold" if options.threshold else "class_weights"
        raise InputError(f"task_options.{key}: is for up to {MAX_LISTED:,} classes. Remove it.")


def _of_loss(options: TaskOptions, learnt: Preprocessing) -> dict[str, Any]:
    if options.loss == "quantile" or options.quantiles:
        return {"loss": "quantile", "levels": tuple(sorted({*options.quantiles})) or USUAL_LEVELS}
    loss = learnt.loss if options.loss == "auto" else options.loss
    if loss in LOG_LOSSES and np.min(learnt.largest) <= 0:
        raise InputError(f"task_options.loss: {loss} needs labels of 0 or more. Set it to squared.")
    return {"loss": loss}


def _of_classes(options: TaskOptions, learnt: Preprocessing) -> dict[str, Any]:
    classes, shares, given = learnt.classes, learnt.shares, options.class_weights
    for key in ("positive", "threshold") if len(classes) != 2 else ():
        if getattr(options, key):
            raise InputError(
                f"task_options.{key}: is for two classes, and there are {len(classes):,}. Use "
                "task_options.class_weights."
            )
    positive = _class("positive", options.positive, classes) if options.positive else ""
    if not positive and len(classes) == 2 and shares:
        # By their names, since a published head may have them in another order.
        is_rare = has_rare_class(shares) or learnt.metric
        positive = min(shares, key=shares.__getitem__) if is_rare else max(classes)
    weights = {}
    if given == "balanced":
        weights = {name: 1 / len(classes) / share for name, share in shares.items() if share}
    elif given != "none":
        weights = {_class("class_weights", name, classes): it for name, it in given.items()}
    return {"positive": positive, "class_weights": weights}


def _class(key: str, name: str, classes: tuple[str, ...]) -> str:
    alike = (
        [name] if name in classes else [c for c in classes if plain_label(c) == plain_label(name)]
    )
    if len(alike) != 1:
        hint = suggest(name, classes[:MAX_LISTED])
        raise InputError(f"task_options.{key}: there is no class {name!r:.80}. {hint:.600}")
    return alike[0]

"""Finds a user's task, and calls its methods so that a mistake in one names its line."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpuflow.core import user_code
from tpuflow.core.errors import InputError
from tpuflow.models.catalogue import TASKS, Metric, TaskEntry
from tpuflow.models.contracts import KEYS, MASK, Arrays

MODEL, START = "model", "start"  # the one that is trained, and its starting weights
KEY, DIRECTIONS = "task", ("lower", "higher")
EXTENDABLE = tuple(name for name in TASKS if name != "recommend")
_STANDALONE = TaskEntry("tpuflow.models.tasks.standalone:Standalone", {}, needs_labels=False)


def entry_of(reference: str) -> TaskEntry:
    kind = user_code.find(reference, KEY)
    extends = getattr(kind, "extends", "")
    is_whole = all(callable(getattr(kind, name, None)) for name in ("forward", "loss"))
    if not isinstance(kind, type) or not (extends in EXTENDABLE if extends else is_whole):
        raise InputError(
            f"{KEY}: {reference} is no task. Write a class with the methods forward(self, models, "
            f"batch, keys) and loss(self, outputs, labels), or with `extends`, one of "
            f"{', '.join(EXTENDABLE)}."
        )
    given = getattr(kind, "metrics", {})
    if not isinstance(given, dict) or not all(way in DIRECTIONS for way in given.values()):
        raise InputError(
            f"{KEY}: the metrics of {reference} should name methods, each with the direction that "
            'is better, as in {"hits": "higher", "cost": "lower"}.'
        )
    given = given | ({"loss": "lower"} if hasattr(kind, "loss") else {})
    for name in given:
        if not callable(found := getattr(kind, name, None)) and not _accumulates(found):
            raise InputError(f"{KEY}: {reference} lacks {name}(self, outputs, labels). Add it.")
    if extends and hasattr(kind, "predict"):
        raise InputError(f"{KEY}: {reference} predicts as {extends} does. Remove its `predict`.")
    frozen = getattr(kind, "frozen", {})
    are_named = isinstance(frozen, dict) and all(
        str(name).isidentifier() and name != MODEL and isinstance(it, str)
        for name, it in frozen.items()
    )
    if not are_named or (frozen and not hasattr(kind, "forward")):
        raise InputError(
            f"{KEY}: `frozen` of {reference} should name models for its `forward`, as in "
            '{"reference": "start", "teacher": "models/NAME/VERSION"}.'
        )
    base = TASKS[extends] if extends else _STANDALONE
    declared = {name: Metric(way == "higher") for name, way in given.items()}
    return dataclasses.replace(
        base,
        metrics=declared | dict(base.metrics) | declared,
        extends=extends,
        options=tuple(name for name in base.options if name not in ("loss", "quantiles")),
        frozen={name: "" if place == START else place for name, place in frozen.items()},
        couples_rows=bool(getattr(kind, "couples_rows", False)),
    )


class Definition:
    """With no reference, it adds nothing to a built-in task."""

    def __init__(self, reference: str = "", classes: tuple[str, ...] = ()) -> None:
        self.reference = reference
        self._given: Any = None
        if reference:
            with user_code.blamed(KEY, f"building {reference}"):
                self._given = user_code.find(reference, KEY)()
            self._given.classes = classes
        loss = {"loss": ""} if self.has("loss") else {}
        self.names = list(getattr(self._given, "metrics", {}) | loss)
        self.logged = [n for n in self.names if not _accumulates(getattr(self._given, n))]
        self.couples_rows = bool(getattr(self._given, "couples_rows", False))

    def has(self, method: str) -> bool:
        return hasattr(self._given, method)

    def run(self, method: str, model: Any, inputs: Arrays, batch: Arrays) -> Any:
        keys = jax.random.wrap_key_data(batch[KEYS], impl="threefry2x32")
        with user_code.blamed(KEY, f"{self.reference}.{method}"):
            given = inputs | {MASK: batch[MASK] > 0}
            return getattr(self._given, method)({MODEL: model} | model.frozen_models, given, keys)

    def values(self, name: str, outputs: Any, labels: Any, shape: tuple[int, ...]) -> jax.Array:
        found = getattr(self._given, name)
        with user_code.blamed(KEY, f"{self.reference}.{name}"):
            compute = found.counts if _accumulates(found) else found
            values = jnp.asarray(compute(outputs, labels), jnp.float32)
        if values.shape[: len(shape) if _accumulates(found) else None] != shape:
            raise InputError(
                f"{KEY}: {self.reference}.{name} returns an array {values.shape} for {shape[0]} "
                f"rows. Return one number for each {'token' if shape[1:] else 'row'}, {shape}, and "
                "not their mean."
            )
        return values

    def metric(self, name: str, total: np.ndarray, weight: np.ndarray) -> float:
        if not _accumulates(found := getattr(self._given, name)):
            return float(total / weight) if weight else 0.0
        with user_code.blamed(KEY, f"{self.reference}.{name}.value"):
            value = float(found.value(total))
        if not math.isfinite(value):
            raise InputError(
                f"{KEY}: {self.reference}.{name}.value gives {value} for some of the rows. Return "
                "a number whatever the counts are."
            )
        return value


def _accumulates(metric: Any) -> bool:
    return hasattr(metric, "counts") and hasattr(metric, "value")

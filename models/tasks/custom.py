"""A task of the user's own: a loss and metrics, on the rows and predictions of a built-in one."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from tpuflow.core import user_code
from tpuflow.core.errors import InputError
from tpuflow.core.schema import Preprocessing
from tpuflow.models.catalogue import TASKS, Metric, TaskEntry
from tpuflow.models.contracts import MASK, Arrays, Forward, Guess, Measures, Task, share

KEY, EXTENDABLE, DIRECTIONS = "task", ("classify", "regress"), ("lower", "higher")
TRIAL_ROWS = 3


def entry_of(reference: str) -> TaskEntry:
    kind = user_code.find(reference, KEY)
    if not isinstance(kind, type) or getattr(kind, "extends", None) not in EXTENDABLE:
        raise InputError(
            f'{KEY}: {reference} is no task. Write a class with extends = "classify" or '
            '"regress", and a method loss(self, outputs, labels).'
        )
    given = getattr(kind, "metrics", {})
    if not isinstance(given, dict) or not all(way in DIRECTIONS for way in given.values()):
        raise InputError(
            f"{KEY}: the metrics of {reference} should name methods, each with the direction that "
            'is better, as in {"hits": "higher", "cost": "lower"}.'
        )
    declared = {name: Metric(way == "higher") for name, way in (given | {"loss": "lower"}).items()}
    if missing := [name for name in declared if not callable(getattr(kind, name, None))]:
        raise InputError(f"{KEY}: {reference} lacks {missing[0]}(self, outputs, labels). Add it.")
    extends = kind.extends  # type: ignore[attr-defined]
    inherited = {name: m for name, m in TASKS[extends].metrics.items() if name not in declared}
    return dataclasses.replace(TASKS[extends], metrics=declared | inherited, extends=extends)


class CustomTask(Task):
    def __init__(self, reference: str, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        self._reference, entry = reference, entry_of(reference)
        self._base = pkgutil.resolve_name(entry.location)(preprocessing)
        self.signature = self._base.signature
        with user_code.blamed(KEY, f"building {reference}"):
            self._own = user_code.find(reference, KEY)()
        self._own.classes = preprocessing.classes
        self._names = list(getattr(self._own, "metrics", {}) | {"loss": ""})
        # On shapes alone, so that a mistake shows before any chip is asked for.
        empty = self.encode(self.no_rows())
        batch = {n: np.zeros((TRIAL_ROWS, *a.shape[1:]), a.dtype) for n, a in empty.items()}
        outputs = np.zeros((TRIAL_ROWS, self.signature.outputs), np.float32)
        jax.eval_shape(
            lambda *trial: self._sums(self._names, *trial), outputs, batch | {MASK: outputs[:, 0]}
        )

    def encode(self, rows: pa.Table) -> Arrays:
        return self._base.encode(rows)

    def model_inputs(self, batch: Arrays) -> Arrays:
        return self._base.model_inputs(batch)

    def loss(self, forward: Forward, batch: Arrays) -> tuple[Any, Any]:
        sums = self._sums(["loss"], forward(self.model_inputs(batch)), batch)
        return sums["own loss"], sums["own"]

    def tally(self, forward: Forward, batch: Arrays) -> Arrays:
        outputs = forward(self.model_inputs(batch))
        return self._base.tally(lambda _: outputs, batch) | self._sums(self._names, outputs, batch)

    def summarize(self, totals: Mapping[str, np.ndarray]) -> Measures:
        base = self._base.summarize(totals)
        declared = {name: share(totals[f"own {name}"], totals["own"]) for name in self._names}
        return base.model_copy(update={"metrics": declared | base.metrics | declared})

    def guesses(self, train: pa.Table) -> dict[str, Guess]:
        return self._base.guesses(train)

    def predict(self, forward: Forward, batch: Arrays) -> Arrays:
        return self._base.predict(forward, batch)

    def decode(self, rows: pa.Table, outputs: Arrays) -> pa.Table:
        return self._base.decode(rows, outputs)

    def _sums(self, names: list[str], outputs: jax.Array, batch: Arrays) -> Arrays:
        outputs, labels, weights = self._base.compared(outputs, batch)
        sums = {"own": weights.sum()}
        for name in names:
            with user_code.blamed(KEY, f"{self._reference}.{name}"):
                values = jnp.asarray(getattr(self._own, name)(outputs, labels), jnp.float32)
            if values.shape != weights.shape:
                raise InputError(
                    f"{KEY}: {self._reference}.{name} returns an array {values.shape} for "
                    f"{len(weights)} rows. Return one number for each row, and not their mean."
                )
            sums[f"own {name}"] = (jnp.where(weights > 0, values, 0) * weights).sum()
        return sums

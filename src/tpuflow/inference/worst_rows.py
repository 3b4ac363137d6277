"""Keeps the test rows with the highest loss."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from tpuflow.core.schema import ERROR, KEPT
from tpuflow.engine import hosts
from tpuflow.models.contracts import Arrays
from tpuflow.models.tasks.base import Task

ROWS, MAX_TEXT, MAX_KEPT = 10, 200, 8
LOSS = "loss"


class WorstRows:
    def __init__(self, task: Task) -> None:
        self._task, self._found = task, list[tuple[float, dict[str, str]]]()

    def look_at(self, rows: pa.Table, outputs: Arrays) -> None:
        """`outputs` are the task's predictions, and each row's loss."""
        losses, least = outputs[LOSS], self._found[-1][0] if len(self._found) == ROWS else 0
        if not len(places := [at for at in np.argsort(-losses)[:ROWS] if losses[at] > least]):
            return
        rows = rows.take(places)
        results = self._task.decode(rows, {name: it[places] for name, it in outputs.items()})
        unshown = {ERROR, "scores", "quantiles"} & set(results.column_names)
        kept = rows.select([name for name in rows.column_names if name.startswith(KEPT)][:MAX_KEPT])
        pairs = zip(results.drop_columns(list(unshown)).to_pylist(), places, strict=True)
        for at, (result, place) in enumerate(pairs):
            more = {name.removeprefix(KEPT): kept[name][at].as_py() for name in kept.column_names}
            shown = {name: _text(it) for name, it in (result | more | result).items()}
            self._found.append((float(losses[place]), shown))
        self._found = _worst(self._found)

    def of_all_hosts(self) -> tuple[dict[str, str], ...]:
        each = hosts.gathered(json.dumps(self._found).encode())
        return tuple(row for _, row in _worst([pair for it in each for pair in json.loads(it)]))


def _worst(found: list[Any]) -> list[Any]:
    return sorted(found, key=lambda pair: (-pair[0], pair[1]["id"]))[:ROWS]


def _text(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{name} {_text(inner)}" for name, inner in value.items()]
    if isinstance(value, list):
        return ", ".join(map(_text, value))[:MAX_TEXT]
    return (
        f"{value:.6g}"
        if isinstance(value, float)
        else ""
        if value is None
        else f"{value}"[:MAX_TEXT]
    )

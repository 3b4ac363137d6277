"""The columns that say how a row is split and weighed, and are not learnt from."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core.errors import InputError, suggest
from tpuflow.data import hashing
from tpuflow.data.formats.contract import plain_name
from tpuflow.data.sources.contract import Facts, Request
from tpuflow.data.table import times
from tpuflow.data.table.cells import Cells

USUAL_WEIGHTS = (
    "sample_weight",
    "sample_weights",
    "sampleweight",
    "instance_weight",
    "row_weight",
    "class_weight",
)
NONE = "none"  # turns off a column that would be found by its name
MAX_WEIGHT = 1e30

Reject = Callable[[np.ndarray, Cells, str], None]


def rejecting(errors: dict[int, str]) -> Reject:
    """Return what notes each wrong row's first fault. `{}` in a reason stands for its cell."""

    def reject(wrong: np.ndarray, column: Cells, why: str) -> None:
        for place in np.flatnonzero(wrong).tolist():
            errors.setdefault(place, why.replace("{}", f"{column.text[place].as_py()!r:.40}"))

    return reject


class Roles(NamedTuple):
    group: str = ""
    time: str = ""
    weight: str = ""
    day_first: bool | None = None  # in dates such as 03/04/2026, once some date has shown it

    @property
    def columns(self) -> set[str]:
        return {self.group, self.time, self.weight} - {""}

    def groups(self, cells: Mapping[str, Cells], rows: int, reject: Reject) -> np.ndarray:
        column_cells = cells.get(self.group) or Cells(pa.nulls(rows))
        # 007, 7 and 7.0 are one patient, as programs spell a number differently.
        names = pc.replace_substring_regex(
            Cells(column_cells.values).categories, r"^0+(\d+)$", r"\1"
        )
        reject(
            names.is_null().to_numpy(False), column_cells, f"it has no {self.group} (data.group)"
        )
        return hashing.splitmix(hashing.of_values(names))

    def times(
        self, cells: Mapping[str, Cells], rows: int, reject: Reject, facts: Facts
    ) -> np.ndarray:
        if not self.time:
            return np.full(rows, np.nan)
        column_cells = cells.get(self.time) or Cells(pa.nulls(rows))
        seconds = times.seconds(column_cells, self.day_first, facts.setdefault(times.FACTS, {}))
        why = f"its {self.time} is {{}}, which is no date or time (data.time)"
        reject(~np.isfinite(seconds), column_cells, why)
        return seconds

    def weights(self, cells: Mapping[str, Cells], rows: int, reject: Reject) -> np.ndarray:
        column_cells = cells.get(self.weight) or Cells(pa.nulls(rows))
        is_fit = (column_cells.numbers >= 0) & (column_cells.numbers < MAX_WEIGHT)
        reject(
            ~is_fit, column_cells, f"its {self.weight} is {{}}, and a weight is a number from 0 up"
        )
        return np.where(is_fit, column_cells.numbers, 0).astype(np.float32)


def told_by(
    roles: Roles, records: Sequence[Mapping[str, object]], errors: dict[int, str], facts: Facts
) -> Iterator[tuple[int, float, float]]:
    """Yield the group's hash, the time and the weight of each record."""
    cells = {
        name: Cells(
            pa.array([None if (v := r.get(name)) is None else str(v) for r in records], "string")
        )
        for name in roles.columns
    }
    return told_in(roles, cells, len(records), errors, facts)


def told_in(
    roles: Roles, cells: Mapping[str, Cells], rows: int, errors: dict[int, str], facts: Facts
) -> Iterator[tuple[int, float, float]]:
    reject = rejecting(errors)
    groups = roles.groups(cells, rows, reject) if roles.group else np.zeros(rows, np.uint64)
    weights = roles.weights(cells, rows, reject) if roles.weight else np.ones(rows)
    seconds = roles.times(cells, rows, reject, facts)
    return zip(groups.tolist(), seconds.tolist(), weights.tolist(), strict=True)


def roles_of(
    request: Request, columns: Collection[str], cuts: bool = True, usual_times: Collection[str] = ()
) -> Roles:
    """`cuts` says whether any split is left to be cut from train."""
    data = request.data
    if request.predicting:
        return Roles()
    taken = set(
        map(plain_name, (*data.input, *data.ignore, *data.categories, data.label, *request.labels))
    )

    def column(key: str, usual: Collection[str] = ()) -> str:
        name = plain_name(getattr(data, key))
        if not name or (name == NONE and name not in columns):
            return "" if name else next((n for n in usual if n in columns and n not in taken), "")
        if name not in columns:
            hint = suggest(name, list(columns))
            raise InputError(f"data.{key}: there is no column {name!r:.80}. {hint:.1600}")
        if name in map(plain_name, (data.label, *request.labels)) and key != "weight":
            raise InputError(f"data.{key}: {name!r} is the label. Name another column.")
        return name

    time = column("time", usual_times if cuts else ())
    if time and not cuts:
        request.refuse_idle_time()
    day_first = times.is_day_first(time, (request.facts or {}).get(times.FACTS, {})) or None
    return Roles(column("group"), time, column("weight", USUAL_WEIGHTS), day_first)

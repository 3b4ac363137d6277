"""Divides test rows by the values of the columns in `evaluate.by`."""

import contextlib
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.config.settings import Settings
from tpuflow.core.errors import InputError
from tpuflow.core.schema import KEPT, ColumnSchema, TableSchema
from tpuflow.data.blocks import Blocks, Sample
from tpuflow.data.formats.contract import plain_name
from tpuflow.data.table import times
from tpuflow.data.table.cells import DATE, Cells

MAX_VALUES, RANGES, SAMPLE_ROWS, MAX_NAME = 24, 5, 2**16, 80
MISSING, OTHERS = "(missing)", "(the others)"


class Slicer:
    """A column's commonest values. Of many numbers it takes fifths, and of many dates periods."""

    def __init__(self, name: str, sample: pa.Table, table: TableSchema, is_code: bool) -> None:
        self.name, self._table = name, table
        kept = (it for it in sample.column_names if it.startswith(KEPT))
        self._column = next(it for it in kept if plain_name(it[len(KEPT) :]) == plain_name(name))
        self._edges, self._period, cells = np.zeros(0), "", self._cells(sample)
        if pc.count_distinct(cells.categories).as_py() > MAX_VALUES and not is_code:
            numbers = cells.numbers[np.isfinite(cells.numbers)]
            if len(numbers) and not cells.words.any() and cells.column.digits < 2:
                shares = np.arange(1, RANGES) / RANGES
                self._edges = np.unique(np.quantile(numbers, shares, method="nearest"))
            elif pc.all(pc.match_substring_regex(cells.categories, DATE)).as_py():
                self._take_periods(cells)
        counts = pc.value_counts(self._keys(cells).drop_null()).to_pylist()
        ranked = sorted((-it["counts"], it["values"]) for it in counts)[:MAX_VALUES]
        self._values = pa.array(sorted(value for _, value in ranked), pa.string())
        spelled = cells.text.take(pc.index_in(self._values, self._keys(cells)))
        shown = (self._values if self._period else spelled).to_pylist()
        if len(self._edges):
            edges = [f"{edge:.6g}" for edge in self._edges]
            between = (f"{low} to under {high}" for low, high in itertools.pairwise(edges))
            shown = [f"under {edges[0]}", *between, f"{edges[-1]} and over"]
        self.values = [*(value[:MAX_NAME] for value in shown), OTHERS, MISSING]

    def numbers(self, rows: pa.Table) -> np.ndarray:
        """Return each row's place among `values`."""
        cells, others = self._cells(rows), len(self.values) - 2
        if len(self._edges):
            places = np.searchsorted(self._edges, cells.numbers, "right")
            return np.where(np.isnan(cells.numbers), others + ~cells.words, places)
        places = pc.index_in(keys := self._keys(cells), self._values).fill_null(others)
        return pc.if_else(keys.is_null(), others + 1, places).to_numpy()

    def _cells(self, rows: pa.Table) -> Cells:
        column = self._table.columns.get(plain_name(self.name), ColumnSchema(unit=None))
        return Cells(rows[self._column].combine_chunks(), column, self._table)

    def _take_periods(self, cells: Cells) -> None:
        times.seconds(cells, None, shown := dict[str, str]())
        with contextlib.suppress(InputError):  # dates that may mean either stay as they are
            self._day_first = times.is_day_first("", shown, usual=cells.column.day_first)
            self._period = "M"
            self._period = (
                "M" if pc.count_distinct(self._keys(cells)).as_py() <= MAX_VALUES else "Y"
            )

    def _keys(self, cells: Cells) -> pa.Array:
        if not self._period:
            return cells.categories
        unknown = np.isnan(seconds := times.seconds(cells, self._day_first, {}))
        moments = np.nan_to_num(seconds).astype("datetime64[s]")
        return pa.array(np.datetime_as_string(moments, self._period), mask=unknown)  # type: ignore[call-overload]


def slicers_of(settings: Settings, test: Blocks, table: TableSchema | None) -> list[Slicer]:
    if not (names := settings.evaluate.by):
        return []
    kept = [name for name in test.read(0).column_names if name.startswith(KEPT)]
    sample, codes = (
        Sample(test, SAMPLE_ROWS).whole(kept),
        {*map(plain_name, settings.data.categories)},
    )
    return [Slicer(it, sample, table or TableSchema(), plain_name(it) in codes) for it in names]

"""The one way from a table's raw cells to prepared rows, in training and in prediction."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core import columns as arrow
from tpuflow.core.schema import (
    BETWEEN,
    ERROR,
    ID,
    KEPT,
    LABEL,
    NUMBERS,
    WEIGHT,
    Column,
    Schema,
    TableSchema,
    input_column,
    source_of,
)
from tpuflow.data import hashing, images
from tpuflow.data.formats.contract import Batch, plain_name
from tpuflow.data.sources.contract import Facts, Rows, join_facts
from tpuflow.data.splitting.keys import Keys, hash_of
from tpuflow.data.table import dates, tags
from tpuflow.data.table.cells import Cells, cells_of
from tpuflow.data.table.kept import kept_columns
from tpuflow.data.table.roles import Reject, Roles, rejecting

MAX_CATEGORY = 10_000  # characters, also of a class
_LARGEST = float(np.finfo(np.float32).max)
_TRUTHS = pa.array(["false", "true", "no", "yes"])
PLAIN_KINDS = ("numbers", "categories", "image")  # any other has an encoder


class Encoded(NamedTuple):
    values: pa.Array
    errors: Mapping[int, str]  # by the row's place
    keys: np.ndarray | None = None  # where this input decides a row's split
    contents: np.ndarray | None = None  # and where it tells copies
    facts: Facts = {}


ColumnEncoder = Callable[[Sequence[Cells]], Encoded]  # from the columns that an input names
Encoder = Callable[[Batch, Mapping[str, Sequence[Cells]]], Mapping[str, Encoded]]  # by input


@dataclass(frozen=True)
class RowEncoder:
    row: Schema
    table: TableSchema
    sources: Mapping[str, tuple[str, ...]]  # the columns of each input
    label: str  # where there is none, every row has the label 1
    labels: tuple[str, ...]  # as the settings spell them, where there are several
    id: str
    kept: pa.Schema
    learns_numbers: bool
    separator: str | None  # of tags, if the label has them. Empty for the usual ones
    needs_label: bool
    predicting: bool
    depth: images.Depth
    roles: Roles
    keyed: tuple[str, ...]  # the columns that decide a row's split, if nothing else does
    compared: tuple[str, ...]  # those in which copies are equal

    @property
    def read(self) -> list[str]:
        return list(dict.fromkeys(source_of(n) for names in self.sources.values() for n in names))

    @functools.cached_property
    def needed(self) -> list[str]:
        return [name for name in self.read if name not in self.row.optional]

    @functools.cached_property
    def dated(self) -> list[str]:
        names = (*self.compared, *(name for names in self.sources.values() for name in names))
        return sorted({source_of(name) for name in names if source_of(name) != name})

    @property
    def label_columns(self) -> list[str]:
        return list(map(plain_name, self.labels)) or [self.label]

    @property
    def numeric(self) -> list[str]:
        """The columns that are read as numbers."""
        names = self.sources.get(NUMBERS, ())
        return [*names, *self.label_columns * self.learns_numbers]

    def key(self, has_records: bool) -> object:
        """All that decides the rows. What a grown source may change without effect is left out."""
        columns, effective = self.table.columns, {"unit", "offset", "truths", "digits", "day_first"}
        effective |= {"is_complete"} if has_records else set()
        used = {
            n: columns[n].model_dump(include=effective)
            for n in [*self.read, *self.dated, *self.label_columns]
            if n in columns
        }
        commas = sorted(name for name, column in columns.items() if column.decimal == ",")
        table = self.table.model_dump(exclude={"columns"}), sorted(columns) if has_records else ()
        splitting = self.roles, self.keyed, self.compared
        labels = self.label, self.labels, self.separator
        return self.sources, labels, self.id, self.depth, used, commas, table, splitting

    def rows(
        self,
        batch: Batch,
        path: str,
        encode: Encoder,
        columns: Mapping[str, pa.Array] | None = None,
    ) -> Rows:
        """`columns` are the batch's own, where the caller has them already."""
        cells = cells_of(Batch(batch.first, columns) if columns else batch, self.table)
        count, errors = len(batch), dict(batch.errors)
        numeric = (name for name in (*self.numeric, self.roles.weight) if name in cells)
        facts = {name: cells[name].facts(batch.separator) for name in numeric}
        nothing, reject = Cells(pa.nulls(count)), rejecting(errors)
        cells |= dict.fromkeys(self._within_nulls(cells), nothing)
        if why := self.lack(batch, cells):
            reject(np.ones(count), nothing, why)
        if not batch.has_header and self.needed:
            given = [cells[n].values.is_valid().to_numpy(False) for n in self.needed if n in cells]
            is_bare = ~np.any([np.zeros(count, bool), *given], 0)
            for place in np.flatnonzero(is_bare).tolist():  # unless it says that they are null
                own_fields = Batch(0, batch.records()[place : place + 1]).columns()
                is_bare[place] = own_fields.keys().isdisjoint(self.needed)
            reject(is_bare, nothing, "it has none of the inputs")
            for name, other, are_renamed in self._renamings(cells):
                reject(are_renamed, nothing, f"it has {other!r:.40}, and no {name!r}")
        for name in self.dated:
            cells |= dates.parts_of(name, cells.get(name, nothing), reject, facts)
        table, keys, contents = {}, None, None
        taken = {name: [cells.get(n, nothing) for n in of] for name, of in self.sources.items()}
        special = encode(batch, taken)
        for name, column in self.row.inputs.items():
            sources = dict(zip(self.sources[name], taken[name], strict=True))
            if column.kind == "image":
                [files] = (column_values.values.to_pylist() for column_values in sources.values())
                found = [self._image(c, column, at, errors, facts) for at, c in enumerate(files)]
                table[input_column(name)] = arrow.to_arrow(found, column)
            elif column.kind in PLAIN_KINDS:
                table[input_column(name)] = _input(column, sources, reject, self.predicting)
            else:
                encoded = special[name]
                table[input_column(name)] = encoded.values
                keys = keys if encoded.keys is None else encoded.keys
                contents = contents if encoded.contents is None else encoded.contents
                errors.update({**encoded.errors, **errors})
                join_facts(facts, encoded.facts)
        absent = nothing if self.label else Cells(pa.repeat(1, count))
        labels = {name: cells.get(plain_name(name), absent) for name in self.labels or [self.label]}
        table[LABEL] = self._labels(labels, reject, facts)
        table[ID] = row_ids(path, batch.first, count)
        if self.id in cells or (self.id and not self.predicting):
            ids = cells.get(self.id, nothing).text
            reject(ids.is_null().to_numpy(False), nothing, f"it has no {self.id} (data.id)")
            table[ID] = pc.coalesce(ids, table[ID])
        table |= kept_columns(self.kept, {n: c.values for n, c in cells.items()}, count, facts)
        if self.roles.weight:
            table[WEIGHT] = self.roles.weights(cells, count, reject)
        times = self.roles.times(cells, count, reject, facts)
        if self.roles.group:
            keys = self.roles.groups(cells, count, reject)
        elif keys is None and self.id and not self.predicting:
            keys = np.fromiter(map(hash_of, table[ID].cast(pa.binary()).to_pylist()), "u8", count)
        table[ERROR] = (
            pa.array(map(errors.get, range(count)), pa.string())
            if errors
            else pa.nulls(count, pa.string())
        )
        hashed = self._keys(cells, keys, contents, times)
        return Rows(
            pa.table(table),
            hashed,
            {name: column_values for name, column_values in facts.items() if column_values},
        )

    def _keys(
        self,
        cells: Mapping[str, Cells],
        keys: np.ndarray | None,
        contents: np.ndarray | None,
        times: np.ndarray,
    ) -> Keys:
        """Those that are not given come from the cells, and are the same in any column order."""
        of_key, of_content = np.zeros((2, len(times)), np.uint64)
        for name, column in () if self.predicting else cells.items():
            in_key = keys is None and name in self.keyed
            if in_key or (contents is None and name in self.compared):
                hashes = hashing.named(column.hashes(), name)
                of_key += hashes if in_key else 0
                of_content += hashes + column.lost_digits() if name in self.compared else 0
        return Keys(
            hashing.splitmix(of_key) if keys is None else keys,
            hashing.splitmix(of_content + np.uint64(1)) if contents is None else contents,
            times,
        )

    def _within_nulls(self, cells: Mapping[str, Cells]) -> list[str]:
        """Where an object is null, its fields are missing."""
        nulls = tuple(f"{name}." for name, it in cells.items() if it.values.type == pa.null())
        return [name for name in self.needed if name not in cells and name.startswith(nulls)]

    def lack(self, batch: Batch, cells: Mapping[str, Cells]) -> str:
        """Records may leave out a field that is sometimes missing, but not rename it."""
        absent = [name for name in self.needed if name not in cells]
        if not absent or batch.has_header:
            return f"its file has no column {absent[0]!r}" if absent else ""
        columns = self.table.columns
        known = {*columns, *self.read, *self.label_columns, self.id}
        known |= {plain_name(name.removeprefix(KEPT)) for name in self.kept.names}
        fix = "(write null for a missing value)"
        if strangers := [name for name in cells if name not in known]:
            return f"it has {strangers[0]!r:.40}, and no {absent[0]!r} {fix}"
        usual = [name for name in absent if name in columns and columns[name].is_complete]
        return f"it has no {usual[0]!r}, which all training rows had {fix}" if usual else ""

    def _renamings(self, cells: Mapping[str, Cells]) -> Iterator[tuple[str, str, np.ndarray]]:
        """Find rows that have an input under another name, or wrapped in an object."""
        for name in (n for n in self.needed if n in cells and cells[n].values.null_count):
            has_it = cells[name].values.is_valid().to_numpy(False)
            is_complete = name in self.table.columns and self.table.columns[name].is_complete
            for other, column_cells in cells.items():
                is_stranger = is_complete and other not in self.table.columns
                if is_stranger or other.startswith(f"{name}."):
                    has_other = column_cells.values.is_valid().to_numpy(False)
                    if not (has_it & has_other).any():
                        yield name, other, has_other

    def _image(
        self, content: object, column: Column, place: int, errors: dict[int, str], facts: Facts
    ) -> np.ndarray | None:
        try:
            if not isinstance(content, bytes):
                raise images.BadImage("it has no image")
            return images.decode(content, column, self.depth, facts)[0]
        except images.BadImage as error:
            errors.setdefault(place, str(error))
            return None

    def _labels(self, columns: Mapping[str, Cells], reject: Reject, facts: Facts) -> pa.Array:
        if self.separator is not None:
            heard = reject if self.needs_label else rejecting({})
            return tags.tags_in(columns, self.separator, heard, facts.setdefault(tags.FACTS, {}))
        if not self.learns_numbers:
            [cells] = columns.values()
            classes = cells.classes
            reject(_are_long(classes), cells, f"its label has over {MAX_CATEGORY:,} characters")
            if classes.null_count and self.needs_label:
                is_spelled = pc.and_(classes.is_null(), cells.text.is_valid()).to_numpy(False)
                reject(
                    is_spelled, cells, "its label is {}, which counts as missing (see data.missing)"
                )
            return classes
        return joined([self._target(name, cells, reject) for name, cells in columns.items()])

    def _target(self, name: str, cells: Cells, reject: Reject) -> np.ndarray:
        places = pc.index_in(cells.categories, _TRUTHS) if cells.words.any() else pa.nulls(0)
        # As clicks are often saved.
        if len(places) and places.null_count == cells.categories.null_count:
            cells = Cells(pc.bit_wise_and(places, 1))
        return cells.numbers if self.predicting else _numbers(cells, name, reject, "")


def joined(targets: Sequence[np.ndarray]) -> pa.Array:
    """A row has a label if it has any of its numbers."""
    each = [pa.array(it, mask=~np.isfinite(it)).cast(pa.string()) for it in targets]
    if len(each) == 1:
        return each[0]
    text = pc.binary_join_element_wise(*each, BETWEEN, null_handling="replace")
    return pc.if_else(np.isfinite(np.stack(targets)).any(0), text, None)


def row_ids(path: str, first: int, count: int) -> pa.Array:
    numbers = pa.array(np.arange(first, first + count)).cast(pa.string())
    return pc.binary_join_element_wise(path, numbers, ":")


def _input(
    column: Column, sources: Mapping[str, Cells], reject: Reject, predicting: bool
) -> pa.Array:
    if column.kind == "categories":
        arrays = []
        for name, cells in sources.items():
            are_long = _are_long(cells.categories)
            reject(are_long, cells, f"its {name} has over {MAX_CATEGORY:,} characters")
            arrays.append(
                pc.if_else(are_long, None, cells.categories) if are_long.any() else cells.categories
            )
        return pa.StructArray.from_arrays(arrays, list(sources))
    name, cells = next(iter(sources.items()))
    if not column.names:
        matrix, wrong = cells.vectors(column.size)
        reject(wrong, cells, f"its {name} is no list of {column.size} numbers")
        with np.errstate(over="ignore"):
            return arrow.from_numpy(matrix.astype(np.float32), column)
    fix = "" if predicting else "(if it holds categories, list it in data.categories)"
    matrix = np.empty((len(cells.values), len(sources)), np.float32)
    for place, (name, cells) in enumerate(sources.items()):
        numbers = _numbers(cells, name, reject, fix)
        with np.errstate(over="ignore"):
            matrix[:, place] = numbers - cells.column.offset if cells.column.offset else numbers
    return arrow.from_numpy(matrix, column)


def _are_long(text: pa.Array) -> np.ndarray:
    if text.nbytes < MAX_CATEGORY or (pc.max(pc.binary_length(text)).as_py() or 0) <= MAX_CATEGORY:
        return np.zeros(len(text), bool)
    return pc.greater(pc.utf8_length(text), MAX_CATEGORY).fill_null(False).to_numpy(False)


def _numbers(cells: Cells, name: str, reject: Reject, fix: str) -> np.ndarray:
    reject(cells.words, cells, f"its {name} is {{}}, which is no number {fix}".strip())
    sizes, unit = abs(cells.numbers), cells.column.unit
    reject((sizes > _LARGEST) & (sizes < np.inf), cells, f"its {name}, {{}}, is too large")
    if unit or (unit is not None and cells.units.view(np.uint32).any()):
        # A bare amount is in the column's currency, but 5 may mean 5% or 500%.
        allowed = [unit] if unit == "%" else [unit, ""] if unit else [*"$€£¥", ""]
        others = f"are in {unit} (write its sign too)" if unit else "have no such sign"
        reject(
            ~np.isin(cells.units, allowed) & (sizes > 0),
            cells,
            f"its {name} is {{}}, and others {others}",
        )
    return cells.numbers

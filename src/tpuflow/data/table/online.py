"""Reads the records of one request to a server.

A file's rows tell each other how numbers and dates are spelled. A request's may come from many
programs, so a row that could be read in two ways is read alone, beside what the model has learnt.
"""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import pyarrow as pa

from tpuflow.core.columns import arrow_schema
from tpuflow.core.errors import InputError
from tpuflow.core.schema import ERROR, Column, Schema
from tpuflow.data.formats.contract import Batch, plain_name
from tpuflow.data.sources.contract import Facts, Request
from tpuflow.data.table import decimals, times
from tpuflow.data.table.cells import cells_of
from tpuflow.data.table.encoding import RowEncoder
from tpuflow.data.table.parts import row_encoder
from tpuflow.data.table.roles import Roles
from tpuflow.data.table.survey import Profile, Survey

if TYPE_CHECKING:
    from tpuflow.data.processors.tabular import Tabular

# The model has decided what its columns hold, so no survey is needed but for the image's name.
_IMAGE, _OTHER = Profile(kind="image", stored_as=""), Profile(kind="numbers", stored_as="")


def fields_read(row: Schema) -> dict[str, Column]:
    """The columns that a model reads, each with the input that it goes into."""
    inputs = row.inputs.items()
    return {field: it for name, it in inputs for field in it.sources or [plain_name(name)]}


class Reader:
    def __init__(self, request: Request, processor: "Tabular", row: Schema) -> None:
        self._request, self._processor, self._row = request, processor, row
        self._encode, self._schema = processor.encoder(request, row), arrow_schema(row)
        self._expected = dict.fromkeys(fields_read(row), _OTHER)

    def __call__(self, batch: Batch, is_whole: bool = True) -> pa.Table:
        columns = batch.columns()
        profiles = {n: _IMAGE if it.type == pa.binary() else _OTHER for n, it in columns.items()}
        # A row with none of the inputs is to get an error of its own, and not to fail the rest.
        profiles = profiles if is_whole else {**self._expected, **profiles}
        surveyed = Survey(columns=profiles, has_header=False, has_records=True, is_typed=True)
        first = self._encoder(surveyed, None)
        if len(batch) > 1 and _hides_a_lack(first, batch, columns):
            return self._in_halves(batch)
        rows = first.rows(batch, self._request.key, self._encode, columns)
        try:
            final = self._encoder(surveyed, rows.facts) if rows.facts else first
        except InputError as error:
            if len(batch) > 1:
                return self._in_halves(batch)
            why = f"{error}".removeprefix(f"{self._request.key}: ")
            why += " Or send JSON numbers." * ("thousands" in why)
            place = rows.table.column_names.index(ERROR)
            return self._shaped(rows.table.set_column(place, ERROR, pa.array([why])))
        is_changed = _spellings(final) != _spellings(first)
        facts = {fact for of_column in rows.facts.values() for fact in of_column}
        is_open = any(map(decimals.is_open, facts)) or (is_changed and times.EITHER in facts)
        if is_open and len(batch) > 1:
            return self._in_halves(batch)
        if is_changed:
            rows = final.rows(batch, self._request.key, self._encode, columns)
        return self._shaped(rows.table)

    def _in_halves(self, batch: Batch) -> pa.Table:
        return pa.concat_tables(self(it, False) for it in batch.pieces(-(-len(batch) // 2)))

    def _shaped(self, rows: pa.Table) -> pa.Table:
        return rows.select(self._schema.names).cast(self._schema)

    def _encoder(self, surveyed: Survey, facts: Facts | None) -> RowEncoder:
        request = dataclasses.replace(self._request, facts=facts)
        return row_encoder(request, self._processor, surveyed, self._row, Roles())


def _hides_a_lack(encoder: RowEncoder, batch: Batch, columns: Mapping[str, pa.Array]) -> bool:
    """Beside rows that have a field, one that leaves it out would seem to have null there."""
    if encoder.id in columns and columns[encoder.id].null_count:
        return True
    if not any(columns[name].null_count for name in encoder.needed if name in columns):
        return False
    kinds = (Batch(1, [it]) for it in {frozenset(it): it for it in batch.records()}.values())
    return any(encoder.lack(it, cells_of(it)) for it in kinds)


def _spellings(encoder: RowEncoder) -> tuple[set[str], set[str]]:
    columns = encoder.table.columns.items()
    return {n for n, it in columns if it.decimal == ","}, {n for n, it in columns if it.day_first}

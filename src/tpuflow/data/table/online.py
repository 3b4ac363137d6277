"""Reads the records of one request to a server, as a JSON Lines file of them would be read."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import pyarrow as pa

from tpuflow.core.schema import Schema
from tpuflow.data.formats.contract import Batch
from tpuflow.data.sources.contract import Facts, Request
from tpuflow.data.table.encoding import RowEncoder
from tpuflow.data.table.parts import row_encoder
from tpuflow.data.table.roles import Roles
from tpuflow.data.table.survey import Profile, Survey

if TYPE_CHECKING:
    from tpuflow.data.processors.tabular import Tabular

# The model has decided what its columns hold, so no survey is needed but for the image's name.
_IMAGE, _OTHER = Profile(kind="image", stored_as=""), Profile(kind="numbers", stored_as="")


class Reader:
    def __init__(self, request: Request, processor: "Tabular", row: Schema) -> None:
        self._request, self._processor, self._row = request, processor, row
        self._encode = processor.encoder(request, row)

    def __call__(self, batch: Batch) -> pa.Table:
        columns = batch.columns()
        profiles = {n: _IMAGE if it.type == pa.binary() else _OTHER for n, it in columns.items()}
        surveyed = Survey(columns=profiles, has_header=False, has_records=True, is_typed=True)
        encoder = functools.partial(self._encoder, surveyed)
        first = encoder(None)
        rows = first.rows(batch, self._request.key, self._encode, columns)
        # The cells may show other decimal marks, or another order of dates, than training had.
        if rows.facts and _spellings(final := encoder(rows.facts)) != _spellings(first):
            rows = final.rows(batch, self._request.key, self._encode, columns)
        return rows.table

    def _encoder(self, surveyed: Survey, facts: Facts | None) -> RowEncoder:
        request = dataclasses.replace(self._request, facts=facts)
        return row_encoder(request, self._processor, surveyed, self._row, Roles())


def _spellings(encoder: RowEncoder) -> tuple[set[str], set[str]]:
    columns = encoder.table.columns.items()
    return {n for n, it in columns if it.decimal == ","}, {n for n, it in columns if it.day_first}

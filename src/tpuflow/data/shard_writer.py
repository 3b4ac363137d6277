"""Writes rows as one Parquet shard, in blocks of one size."""

from typing import IO, Any, BinaryIO, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tpuflow.core import columns
from tpuflow.core.layout import Layout
from tpuflow.core.schema import (
    CONTENT,
    DIGEST,
    ERROR,
    ID,
    KEPT,
    KEY,
    LABEL,
    NUMBERS,
    REQUEST,
    WEIGHT,
    Schema,
    input_column,
)
from tpuflow.data import hashing
from tpuflow.data.formats.contract import plain_name
from tpuflow.data.sources.contract import Row
from tpuflow.runs.dataset import Shard
from tpuflow.runs.reuse import Stamp

BLOCK_BYTES = 2 * 2**20  # a reader holds about a hundred blocks, to shuffle among them
MAX_BLOCK_ROWS = 8192


class ShardWriter:
    def __init__(self, file: IO[bytes], row: Schema, kept: pa.Schema, more: pa.Schema) -> None:
        """`more` has those that it needs of the keys and the weight."""
        self._file, self._row, self._kept, self._more = file, row, kept, more
        self._block_rows = max(1, min(MAX_BLOCK_ROWS, BLOCK_BYTES // row.row_bytes))
        self._schema = pa.schema([*columns.arrow_schema(row), *kept, *more])
        named = [f"{input_column(n)}.{name}" for n, c in row.inputs.items() for name in c.names]
        noise = (KEY, CONTENT, input_column(NUMBERS))  # which would hardly shrink
        packed = [*named, *(name for name in self._schema.names if name not in noise)]
        self._parquet = pq.ParquetWriter(
            file,
            self._schema.append(pa.field(DIGEST, pa.uint64())),
            compression=dict.fromkeys(packed, "zstd"),
            use_dictionary=[LABEL, *named],
            write_statistics=False,
            write_page_checksum=True,
        )
        self._single: list[Row] = []
        self._held = self._schema.empty_table()
        self._rows = 0

    def add(self, row: Row) -> None:
        self._single.append(row)
        if len(self._single) == self._block_rows:
            self._join_single()

    def extend(self, table: pa.Table) -> None:
        self._join_single()
        self._held = pa.concat_tables(
            [self._held, table.select(self._schema.names).cast(self._schema)]
        )
        if not self._rows and self._held.nbytes > 16 * BLOCK_BYTES:  # its texts are long ones
            self._block_rows = min(self._block_rows, len(self._held))
        while len(self._held) >= self._block_rows:
            self._write_block()

    def close(self) -> None:
        self._parquet.close()

    def store(self, layout: Layout, path: str) -> Shard:
        self._join_single()
        if len(self._held):
            self._write_block()
        self.close()
        stamp = Stamp.written(layout.shards(path), cast(BinaryIO, self._file))
        return Shard(path=path, rows=self._rows, block_rows=self._block_rows, stamp=stamp)

    def _join_single(self) -> None:
        rows, self._single = self._single, []
        if not rows:
            return
        values: list[Any] = [[getattr(row, name) for row in rows] for name in (ID, LABEL, ERROR)]
        for name, column in self._row.inputs.items():
            values.append(columns.to_arrow([row.inputs.get(name) for row in rows], column))
        values += [[None] * len(rows)] * (REQUEST in self._schema.names)
        kept = (plain_name(name.removeprefix(KEPT)) for name in self._kept.names)
        values += [[row.kept.get(name) for row in rows] for name in kept]
        values += [[_value(row, name) for row in rows] for name in self._more.names]
        self.extend(pa.table(values, schema=self._schema))

    def _write_block(self) -> None:
        block, self._held = self._held[: self._block_rows], self._held[self._block_rows :]
        self._parquet.write_table(block.append_column(DIGEST, pa.array(self._digests(block))))
        self._rows += len(block)

    def _digests(self, block: pa.Table) -> np.ndarray:
        digests = np.zeros(len(block), np.uint64)
        for name, column in self._row.inputs.items():
            if column.kind == "categories":
                for column_name, values in zip(
                    column.names, columns.categories(block, name), strict=True
                ):
                    digests += hashing.named(hashing.of_values(values), column_name)
            elif column.kind != "name" and (column.names or not column.tokenizer):
                digests += hashing.named(
                    hashing.of_rows(columns.to_numpy(block, name, column)), name
                )
        return digests


def _value(row: Row, name: str) -> Any:
    if name == WEIGHT:
        return row.weight
    return [getattr(key, name) for key in row.members] if row.members else getattr(row.key, name)

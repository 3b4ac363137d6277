"""Parquet, which is cut between row groups."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tpuflow.data.formats import unpacking
from tpuflow.data.formats.contract import (
    BATCH_BYTES,
    BATCH_ROWS,
    BadFile,
    Batch,
    ByteRange,
    Opened,
    by_name,
)

MAX_BATCH_BYTES = 16 * BATCH_BYTES
MAX_GROUP_BYTES, MAX_GROWTH = 2**30, 10_000  # a row group may exceed one of the two


def batches(opened: Opened) -> Iterator[Batch]:
    with contextlib.ExitStack() as stack:
        file = opened.file
        if unpacking.is_packed(file):  # its index is at the end, so it cannot be streamed
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(unpacking.unpacked(opened.file), file)
        parquet = pq.ParquetFile(
            file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        cut, first = opened.cut or ByteRange(0, parquet.num_row_groups, 1), opened.first
        for index in range(cut.start, cut.stop):
            size = _batch_rows(file, parquet, index)
            for rows in parquet.iter_batches(size, [index], use_threads=False):
                yield Batch(first, by_name(rows.schema.names, rows.columns))
                first += len(rows)


def _batch_rows(file: Any, parquet: pq.ParquetFile, index: int) -> int:
    """A row group's own size is that of its encoded values, which may be far less."""
    group = parquet.metadata.row_group(index)
    chunks = [group.column(place) for place in range(group.num_columns)]
    usual = max(1, min(BATCH_ROWS, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
    total, longest = 8 * sum(chunk.num_values for chunk in chunks), 0
    coded = [
        chunk.path_in_schema
        for chunk in chunks
        if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
        if MAX_BATCH_BYTES // 16 // usual < chunk.total_uncompressed_size < 8 * BATCH_BYTES
    ]
    if coded:
        probe = pq.ParquetFile(file, metadata=parquet.metadata, read_dictionary=coded)
        for rows in probe.iter_batches(8 * BATCH_ROWS, [index], coded, use_threads=False):
            for lengths in (found for column in rows.columns for found in _lengths(column)):
                total += pc.sum(lengths).as_py() or 0
                longest = max(longest, pc.max(lengths).as_py() or 0)
    if total > max(MAX_GROUP_BYTES, MAX_GROWTH * sum(c.total_compressed_size for c in chunks)):
        raise BadFile(
            f"a row group grows to {total >> 20:,} MiB, over {MAX_GROWTH:,} times its size (leave "
            "out the long values that repeat)"
        )
    return max(1, min(usual, MAX_BATCH_BYTES // max(1, longest, total // max(1, group.num_rows))))


def _lengths(values: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_dictionary(values.type):
        yield pc.binary_length(values.dictionary).take(values.indices)
    elif pa.types.is_struct(values.type):
        yield from (found for inner in values.flatten() for found in _lengths(inner))
    elif pa.types.is_nested(values.type):
        yield from _lengths(values.values)


def cuts(opened: Opened, size: int) -> Iterator[ByteRange]:
    if unpacking.is_packed(opened.file):
        return
    metadata = pq.ParquetFile(opened.file).metadata
    start, first, rows, held = 0, 1, 0, 0
    for stop in range(1, metadata.num_row_groups + 1):
        group = metadata.row_group(stop - 1)
        rows, held = rows + group.num_rows, held + group.total_byte_size
        if held >= size or stop == metadata.num_row_groups:
            yield ByteRange(start, stop, first)
            start, first, rows, held = stop, first + rows, 0, 0

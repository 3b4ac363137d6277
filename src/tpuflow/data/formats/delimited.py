"""CSV and TSV. Rows are numbered from 1 below the header, without the empty ones."""

import collections
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tpuflow.core.errors import InputError
from tpuflow.data.formats import unpacking
from tpuflow.data.formats.contract import (
    MAX_ROW_SIZE,
    Batch,
    ByteRange,
    Opened,
    by_name,
)
from tpuflow.data.formats.delimited_rows import STRAY_QUOTES, RowFinder, content_of
from tpuflow.data.formats.dialect import Dialect, dialect_of

HEAD_BYTES = 2**17
# Arrow compiles a pattern for each call, which smaller batches would spend much of their time on.
BATCH_ROWS, BATCH_BYTES = 2**15, 2**23
FIRST_SHARE = 0.25  # of those in the first batch, which may be all that a survey reads
MAX_HEADERS = 64  # rows of a batch that are looked at for being one
_FAULTS = {
    unpacking.TOO_LONG: f"it has over {MAX_ROW_SIZE:,} characters",
    STRAY_QUOTES: "its quotes do not match",
}


def batches(opened: Opened) -> Iterator[Batch]:
    encoding = unpacking.encoding_of(opened)
    if not (dialect := _dialect(opened, encoding)):
        return
    by_name(dialect.names, dialect.names)
    text, first = unpacking.blocks(opened, encoding), opened.first
    is_start = not (opened.cut and opened.cut.start)
    found = RowFinder(dialect).rows(_lines(text, dialect.header_lines if is_start else 0, is_start))
    for rows in _batched(found, len(dialect.names)):
        columns, errors = _parsed(rows, dialect)
        errors |= _repeated_headers(columns, dialect, first)
        yield Batch(first, by_name(dialect.names, columns), errors, dialect.separator)
        first += len(rows)


def cuts(opened: Opened, size: int) -> Iterator[ByteRange]:
    if not (dialect := _dialect(opened, unpacking.encoding_of(opened))):
        return

    def whole_rows(piece: bytes, text: Iterator[bytes], is_start: bool) -> tuple[int, int]:
        """A piece that ends within quotes is cut before that row."""
        finder, count, rest = RowFinder(dialect), 0, b""
        for block in _lines(text, dialect.header_lines if is_start else 0, is_start):
            rows, rest = finder.split(rest + block, is_last=False)
            count += len(rows)
        if not rest:
            return len(piece), count
        if not count:  # quotes that are open for a whole piece are stray ones
            return len(piece), len(finder.split(rest, is_last=True)[0])
        return sum(map(len, piece.splitlines(True)[: -rest.count(b"\n")])), count

    for cut in unpacking.cuts_at_lines(opened, size, whole_rows):
        yield cut._replace(digest=f"{cut.digest} {dialect}")


def _dialect(opened: Opened, encoding: str) -> Dialect | None:
    head = b""
    for block in _lines(unpacking.decoded(unpacking.unpacked(opened.file), encoding), 0, True):
        if len(head := head + block) >= HEAD_BYTES:
            break
    return dialect_of(head[: head.find(b"\n", HEAD_BYTES) + 1 or None].decode(), opened.columns)


def _lines(text: Iterator[bytes], skipped: int, is_start: bool) -> Iterator[bytes]:
    """Blocks of whole lines. Empty lines at the top of the file are not among those `skipped`."""
    for block in unpacking.whole_lines(text):
        block = block.lstrip(b"\n") if is_start else block
        is_start = is_start and not block
        *passed, block = block.split(b"\n", skipped)
        skipped -= len(passed)
        yield block


def _batched(found: Iterator[pa.Array], width: int) -> Iterator[pa.Array]:
    """By the rows alone, and not by blocks, which differ with a file's packing and encoding."""
    held, share = list[pa.Array](), FIRST_SHARE

    def cut(is_last: bool) -> Iterator[pa.Array]:
        nonlocal share
        rows = pa.concat_arrays([pa.array([], pa.string()), *held])
        while len(rows):
            most = int(share * BATCH_ROWS)
            sizes = np.cumsum(pc.binary_length(rows[:most]).to_numpy() + 7 * width)
            count = min(most, 1 + int(np.searchsorted(sizes, share * BATCH_BYTES)))
            if count > len(rows) and not is_last:
                break
            yield rows[:count]
            rows, share = rows[count:], 1
        held[:] = [rows]

    try:
        for rows in found:
            held.append(rows)
            if sum(each.nbytes + 7 * width * len(each) for each in held) >= share * BATCH_BYTES:
                yield from cut(is_last=False)
    except Exception:
        yield from cut(is_last=True)  # the rows before the damage are good
        raise
    yield from cut(is_last=True)


def _parsed(rows: pa.Array, dialect: Dialect) -> tuple[list[pa.Array], dict[int, str]]:
    """A row that cannot be used keeps its place, with empty cells."""
    width = len(dialect.names)
    table, misfits = _table(rows, width, dialect)
    errors = {at: f"it has {n} cells, and the header has {width}" for at, n in misfits.items()}
    if b"\0" in content_of(rows).to_pybytes():
        for at in np.flatnonzero(pc.match_substring(rows, "\0").to_numpy(False)).tolist():
            errors[at] = _FAULTS.get(rows[at].as_py().encode(), "it is not text")
    if errors:
        tables, places = [table], np.setdiff1d(np.arange(len(rows)), list(misfits)).tolist()
        wider = collections.defaultdict[int, list[int]](list)
        for at, count in misfits.items():
            wider[count] += [at] * (width < count <= 2 * width + 256 and "cells" in errors[at])
        for count, indices in ((count, indices) for count, indices in wider.items() if indices):
            found = _table(rows.take(indices), count, dialect)[0]
            extra = pc.binary_join_element_wise(*found.columns[width:], "")
            for at, said in zip(indices, extra.to_pylist(), strict=True):
                if not said.strip():  # separators at the end of a row
                    del errors[at]
            tables.append(found.select(range(width)))
            places += indices
        order = np.zeros(len(rows), int)
        order[places] = np.arange(len(places))
        order[list(errors)] = len(places)
        blank = pa.table({name: [""] for name in table.column_names})
        table = pa.concat_tables([*tables, blank]).take(order)
    columns = [column.combine_chunks() for column in table.columns]
    return [pc.ascii_ltrim(c, " ") for c in columns] if dialect.is_spaced else columns, errors


def _repeated_headers(columns: list[pa.Array], dialect: Dialect, first: int) -> dict[int, str]:
    """Files that were joined may have had their columns in other orders."""
    names, found = [name.lower() for name in dialect.names], {}
    starts = pc.is_in(pc.ascii_lower(columns[0]), pa.array([*names, *dialect.names]))
    for at in np.flatnonzero(starts.to_numpy(False))[:MAX_HEADERS].tolist() if names[1:] else ():
        cells = [column[at].as_py().strip().lower() for column in columns]
        if cells == names:
            found[at] = "it repeats the header"
        elif sorted(cells) == sorted(names):
            raise InputError(
                f"Row {first + at:,} of a CSV file is a header in another order, "
                f"{', '.join(cells):.200}. Keep the joined files apart, in a folder."
            )
    return found


def _table(rows: pa.Array, width: int, dialect: Dialect) -> tuple[pa.Table, dict[int, int]]:
    """Return the rows that have `width` cells, and by their place how many the others have."""
    names, misfits, content = list(map(str, range(width))), dict[int, int](), content_of(rows)

    def note(row: pyarrow.csv.InvalidRow) -> str:
        misfits[row.number - 1] = row.actual_columns
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=content.size + 1),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=note,
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False, column_types=dict.fromkeys(names, pa.string())
        ),
    )
    return table, misfits

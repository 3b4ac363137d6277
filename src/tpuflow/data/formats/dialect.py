"""Works out from the start of a CSV file how it was saved."""

import collections
import contextlib
import csv
import functools
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

from tpuflow.data.formats.contract import MAX_ROW_SIZE, BadFile, plain_name

SEPARATORS = "\t;|,"  # the first wins a tie, because commas also stand in numbers and titles
NEARLY = 0.9
SAMPLE_ROWS, MAX_TITLE_ROWS = 500, 50
csv.field_size_limit(2 * MAX_ROW_SIZE)


class Dialect(NamedTuple):
    separator: str
    names: list[str]
    header_lines: int  # up to and with the header
    is_spaced: bool  # as in `a, b`
    header: str  # its line, which joined files repeat


class _Row(NamedTuple):
    cells: list[str]
    end: int  # the number of its last line


@functools.lru_cache(4)  # for each part of a large file asks
def dialect_of(head: str, columns: tuple[tuple[str, ...], ...] = ()) -> Dialect | None:
    """Nothing for a file without a row. `columns` are names for one that has no header."""
    if "\0" in head[:1024]:
        raise BadFile("it is not text")
    declared = re.match(r'"?sep=([\t -~])"?\s*\n', head, re.IGNORECASE)
    tried = {mark: _rows(head, mark) for mark in (declared[1] if declared else SEPARATORS)}
    scores = {mark: _agreement(rows) for mark, rows in tried.items()}
    separator = next(mark for mark in scores if scores[mark] >= NEARLY * max(scores.values()))
    if not _starts_well(tried[separator]):
        separator = max(scores, key=scores.__getitem__)
    if not _agreement(tried[separator]) and not declared:
        separator = ","
    if not (rows := tried[separator][bool(declared) :]):
        return None
    if columns and (given := _without_header(rows, columns)):
        is_spaced = len(given) > 1 and all(cell.startswith(" ") for cell in rows[0].cells[1:])
        return Dialect(separator, list(given), int(bool(declared)), is_spaced, "")
    header = _header(rows)
    names = header.cells[: max(at for at, name in enumerate(header.cells) if name.strip()) + 1]
    is_spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    names = [name.strip().strip('"') for name in names]
    line = head.split("\n", header.end)[header.end - 1]
    return Dialect(separator, names, header.end, is_spaced, line)


def _rows(head: str, separator: str) -> list[_Row]:
    reader, rows = csv.reader(io.StringIO(head), delimiter=separator), list[_Row]()
    with contextlib.suppress(csv.Error):
        for cells in filter(None, reader):
            if "".join(cells).strip():
                rows.append(_Row(cells, reader.line_num))
            if len(rows) == SAMPLE_ROWS:
                break
    return rows


def _agreement(rows: list[_Row]) -> float:
    """How many rows have the usual number of cells, if that is more than one."""
    widths = collections.Counter(len(row.cells) for row in rows)
    if (width := max(widths, key=lambda found: (widths[found], found), default=0)) < 2:
        return 0
    # Quotes that are left in the names show that the rows were cut in the wrong places.
    names = next(row.cells for row in rows if len(row.cells) == width)
    return widths[width] / (4 if '"' in "".join(names) else 1)


def _starts_well(rows: list[_Row]) -> bool:
    return len(rows) > 1 and len(rows[0].cells) == len(rows[1].cells) > 1


def _header(rows: list[_Row]) -> _Row:
    """The first row that names the columns in use. Only an index column goes without a name."""
    filled = [{at for at, cell in enumerate(row.cells) if cell.strip()} for row in rows]
    counts = collections.Counter(at for places in filled for at in places)
    used = {at for at, count in counts.items() if count > len(rows) / 10}
    if not _agreement(rows):
        return rows[0]
    starts = list(zip(rows[:MAX_TITLE_ROWS], filled, strict=False))
    whole = next((row for row, places in starts if used - {0} <= places), None)
    if whole and (whole is rows[0] or not any(re.fullmatch(r"[-\d.,]+", c) for c in whole.cells)):
        return whole
    return next((row for row, places in starts if len(places) > len(used) / 2), rows[0])


def _without_header(rows: list[_Row], choices: Sequence[Sequence[str]]) -> Sequence[str] | None:
    """Return the names that suit the rows, unless a row near the top holds such names itself."""
    known = set(map(plain_name, choices[0]))
    if any(set(map(plain_name, row.cells)) <= known for row in rows[:MAX_TITLE_ROWS]):
        return None
    [(width, _)] = collections.Counter(len(row.cells) for row in rows).most_common(1)
    filled = max(
        at + 1 for row in rows for at, cell in enumerate(row.cells[:width]) if cell.strip()
    )
    if names := next((names for names in choices if filled <= len(names) <= width), None):
        return names
    raise BadFile(f"its rows have {width} cells, and data.columns names {len(choices[0])}")

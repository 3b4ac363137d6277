"""Finds where a CSV file's rows end, so that a stray quote spoils only its own line."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.data.formats.contract import MAX_ROW_SIZE
from tpuflow.data.formats.dialect import Dialect

STRAY_QUOTES = b"\0quotes\n"  # stands for a line whose cells cannot be told apart


class RowFinder:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect, mark = dialect, rf"\x{ord(dialect.separator):02x}"
        space = " " if dialect.is_spaced else ""
        spaces = " *" if space else ""
        bare, quoted = rf'{spaces}(?:[^"{space}{mark}\n][^{mark}\n]*)?', r'"(?:[^"]|"")*'
        # Arrow reads a line like this as it stands. It knows no space before a quote.
        self._regular = rf'^(?:{quoted}"|{bare})(?:{mark}(?:{quoted}"|{bare}))*\n$'
        self._blank = rf'^(?:[\s\p{{Z}}{mark}]|"\s*")*$'
        opened = rf'{spaces}"(?:[^"]++|"")*+'
        cell, others = rf'(?>{opened}"|{bare})', len(dialect.names) - 1
        self._row = re.compile(rf"{cell}(?:{mark}{cell}){{{others}}}(?:{mark} *)*\n".encode())
        self._unclosed = re.compile(rf"(?:{cell}{mark})*+{opened}\Z".encode())
        self._spaced = re.compile(rf'(?:^|(?<={mark})) *("(?:[^"]++|"")*+")'.encode())

    def rows(self, blocks: Iterator[bytes]) -> Iterator[pa.Array]:
        """Yield the text of each row, from blocks of whole lines."""
        rest = b""
        for block in blocks:
            found, rest = self.split(rest + block, is_last=False)
            yield found
        yield self.split(rest, is_last=True)[0]

    def split(self, text: bytes, is_last: bool) -> tuple[pa.Array, bytes]:
        """Return the rows, and the lines of one whose quotes may yet be closed."""
        content = np.frombuffer(text, np.uint8)
        bounds, rest = np.append(0, np.flatnonzero(content == 10) + 1), b""
        rows = _cut(text, bounds)
        if b'"' in text and not self._are_regular(content, bounds):
            odd = np.flatnonzero(~pc.match_substring_regex(rows, self._regular).to_numpy(False))
            if len(odd):
                rows, bounds = self._mended(text, bounds, odd.tolist(), is_last)
                rest = text[bounds[-1] :]
        return self._with_data(rows, content[bounds[:-1]]), rest

    def _are_regular(self, content: np.ndarray, bounds: np.ndarray) -> bool:
        """Whether quotes only enclose whole cells, within one line. The pattern is slower."""
        quotes = np.flatnonzero(content == ord('"'))
        if (np.searchsorted(quotes, bounds) % 2).any():
            return False
        is_edge = np.zeros(256, bool)
        is_edge[list(f'"\n{self._dialect.separator}'.encode())] = True
        # Index -1 wraps around to the last byte, which ends a line.
        return bool(
            is_edge[content[quotes[::2] - 1]].all() and is_edge[content[quotes[1::2] + 1]].all()
        )

    def _mended(
        self, text: bytes, bounds: np.ndarray, odd: list[int], is_last: bool
    ) -> tuple[pa.Array, np.ndarray]:
        is_bound, rewritten, end = np.ones(len(bounds), bool), dict[int, bytes](), 0
        for line in odd:
            if (start := int(bounds[line])) < end:
                continue
            if (whole := self._row.match(text, start)) and not self._holds_rows(whole[0]):
                end = whole.end()
                is_bound[line + 1 : np.searchsorted(bounds, end)] = False
                if self._dialect.is_spaced:
                    rewritten[start] = self._spaced.sub(rb"\1", whole[0])
            elif (
                not is_last
                and len(text) - start < MAX_ROW_SIZE
                and self._unclosed.match(text, start)
            ):
                is_bound[line + 1 :] = False
                break
            else:
                rewritten[start] = self._literal(text[start : bounds[line + 1] - 1])
        rows = _cut(text, bounds := bounds[is_bound])
        if rewritten:
            places = pa.array(np.isin(bounds[:-1], list(rewritten)))
            rows = pc.replace_with_mask(rows, places, pa.array(rewritten.values(), pa.string()))
        return rows, bounds

    def _holds_rows(self, row: bytes) -> bool:
        """Two stray quotes, many lines apart, would make one cell of all the rows between."""
        lines, others = row.splitlines(), len(self._dialect.names) - 1
        mark = self._dialect.separator.encode()
        return len(lines) > 3 and others > 0 and all(line.count(mark) == others for line in lines)

    def _literal(self, line: bytes) -> bytes:
        """Take its quotes as they stand."""
        cells = line.split(mark := self._dialect.separator.encode())
        if len(cells) != len(self._dialect.names):
            return STRAY_QUOTES
        bare = (c[1:-1] if len(c) > 1 and c[:1] == c[-1:] == b'"' else c for c in cells)
        return mark.join(b'"' + cell.replace(b'"', b'""') + b'"' for cell in bare) + b"\n"

    def _with_data(self, rows: pa.Array, first_bytes: np.ndarray) -> pa.Array:
        """Leave out empty rows and repeated headers. Most rows' first byte rules both out."""
        header = self._dialect.header.lower()
        starts = f' \t\v\f"{self._dialect.separator}{header[:1]}{header[:1].upper()}'.encode()
        has_data = first_bytes != 10
        suspects = np.flatnonzero(np.isin(first_bytes, list(starts)) | (first_bytes > 127))
        if len(suspects):
            suspect_rows = rows.take(suspects)
            is_header = pc.equal(pc.utf8_lower(pc.utf8_trim(suspect_rows, "\ufeff\n")), header)
            is_void = pc.or_(is_header, pc.match_substring_regex(suspect_rows, self._blank))
            has_data[suspects] = ~is_void.to_numpy(False)
        return rows if has_data.all() else rows.filter(has_data)


def content_of(rows: pa.Array) -> pa.Buffer:
    """The bytes of some texts, end to end."""
    offsets = np.frombuffer(rows.buffers()[1], np.int32)
    start, stop = (int(offsets[rows.offset + at]) for at in (0, len(rows)))
    return rows.buffers()[2].slice(start, stop - start) if stop > start else pa.py_buffer(b"")


def _cut(text: bytes, bounds: np.ndarray) -> pa.Array:
    offsets = pa.py_buffer(bounds.astype(np.int32))
    return pa.StringArray.from_buffers(len(bounds) - 1, offsets, pa.py_buffer(text))

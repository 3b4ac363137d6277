"""FASTA. A row has the `id` and `description` of its header, and its `sequence` in capitals."""

import re
from collections.abc import Iterable, Iterator

from tpuflow.data.formats import unpacking
from tpuflow.data.formats.contract import (
    MAX_ROW_SIZE,
    BadFile,
    BadRow,
    Batch,
    ByteRange,
    Opened,
    gathered,
)

_PASSED_OVER = re.compile(r"[\s\d.-]+")  # an alignment's gaps, and GenBank's numbering
_HEADER = re.compile(rb"(?:^|(?<=[\r\n])|(?<=^\xef\xbb\xbf))[ \t]*>")


def batches(opened: Opened) -> Iterator[Batch]:
    lines = unpacking.filled_lines(unpacking.blocks(opened, unpacking.encoding_of(opened)))
    return gathered(_records(lines), opened.first)


def cuts(opened: Opened, size: int) -> Iterator[ByteRange]:
    def whole_rows(piece: bytes, text: Iterator[bytes], _: bool) -> tuple[int, int]:
        starts = [found.start() for found in _HEADER.finditer(piece)]
        if len(piece) < size:  # the file's end
            return len(piece), len(starts)
        if len(starts) < 2:
            raise BadFile("one sequence is too long")
        return starts[-1], len(starts) - 1

    return unpacking.cuts_at_lines(opened, size, whole_rows)


def residues_in(letters: str) -> str:
    if not (sequence := _PASSED_OVER.sub("", letters).removesuffix("*")):
        raise BadRow("it has no sequence")
    if stray := re.search("[^A-Za-z]", sequence):
        raise BadRow(f"it holds {stray[0]!r}, which is no residue")
    return sequence.upper()


def _records(lines: Iterable[str]) -> Iterator[tuple[dict[str, str] | BadRow, int]]:
    header, parts, size = None, list[str](), 0
    for line in map(str.strip, lines):
        if line.startswith(">"):
            if header is not None:
                yield _record(header, "".join(parts), size)
            header, parts, size = line[1:].strip(), [], 0
        elif line and line[0] not in ";#":
            if header is None:
                raise BadFile("it does not start as FASTA does (put a line such as >name first)")
            if (size := size + len(line)) <= MAX_ROW_SIZE:
                parts.append(line)
    if header is not None:
        yield _record(header, "".join(parts), size)


def _record(header: str, letters: str, size: int) -> tuple[dict[str, str] | BadRow, int]:
    name, description = [*header.split(maxsplit=1), "", ""][:2]
    try:
        if size > MAX_ROW_SIZE:
            raise BadRow(f"it has over {MAX_ROW_SIZE:,} letters")
        return {"id": name, "description": description, "sequence": residues_in(letters)}, size
    except BadRow as error:
        return BadRow(f"{name!r:.40}{str(error).removeprefix('it')}"), 0

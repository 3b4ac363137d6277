"""Plain text, with a row for each line that is not empty. Rows are numbered as the lines are."""

import re
from collections.abc import Iterator

from tpuflow.data.formats import unpacking
from tpuflow.data.formats.contract import BadRow, Batch, ByteRange, Opened, gathered

_FILLED_LINES = re.compile(r"(?m)^(?:[^\S\n]*+\S.*\n)+")


def batches(opened: Opened) -> Iterator[Batch]:
    line = opened.first
    for block in unpacking.whole_lines(unpacking.blocks(opened, unpacking.encoding_of(opened))):
        text, counted = block.decode(), 0
        for run in _FILLED_LINES.finditer(text):
            line, counted = line + text.count("\n", counted, run.start()), run.start()
            yield from gathered(map(_row, run[0].split("\n")[:-1]), line)
        line += text.count("\n", counted)


def cuts(opened: Opened, size: int) -> Iterator[ByteRange]:
    return unpacking.cuts_at_lines(
        opened, size, lambda piece, text, _: (len(piece), sum(b.count(b"\n") for b in text))
    )


def _row(line: str) -> tuple[str | BadRow, int]:
    return BadRow("it is too long, or not text") if "\0" in line else line, len(line)

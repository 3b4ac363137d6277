"""JSON Lines, a JSON array of objects, or objects that follow each other."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from tpuflow.data.formats import unpacking
from tpuflow.data.formats.contract import (
    MAX_NESTING,
    MAX_ROW_SIZE,
    BadFile,
    BadRow,
    Batch,
    ByteRange,
    Opened,
    gathered,
)

HEAD_CHARACTERS = 2**16
# An array, perhaps as the first thing in an object; or an object that is spread over lines.
_ARRAY = re.compile(r'\s*(\{\s*"(data|rows|records|items)"\s*:\s*)?\[(?=\s*[{"\]])')
_SPREAD = re.compile(r"\s*(?=\{\s*\n)")
_ENDING = re.compile(r"\s*((,(?!.*\}\s*\n\s*\{).*)?\}\s*)?", re.DOTALL)
_BETWEEN = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(strict=False)
_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"


def batches(opened: Opened) -> Iterator[Batch]:
    if not opened.cut and (start := _opening(head := _head(opened))):
        (text := unpacking.text_of(opened)).read(len(head))
        return gathered(_values(head[start.end() :], text, start.re is _ARRAY), 1)
    lines = unpacking.filled_lines(unpacking.blocks(opened, unpacking.encoding_of(opened)))
    return gathered(((_parsed(line), len(line) + 1) for line in lines), opened.first)


def cuts(opened: Opened, size: int) -> Iterator[ByteRange]:
    def whole_rows(piece: bytes, text: Iterator[bytes], _: bool) -> tuple[int, int]:
        return len(piece), sum(1 for _ in unpacking.filled_lines(text))

    if not _opening(_head(opened)):
        yield from unpacking.cuts_at_lines(opened, size, whole_rows)


def _head(opened: Opened) -> str:
    head, text = b"", unpacking.blocks(opened, unpacking.encoding_of(opened))
    with contextlib.suppress(*unpacking.DAMAGE):  # the rows before it are still to be read
        while len(head.lstrip()) < HEAD_CHARACTERS and (block := next(text, None)) is not None:
            head += block
    return head.decode()[: len(head) - len(head.lstrip()) + HEAD_CHARACTERS]


def _opening(head: str) -> re.Match[str] | None:
    """Nothing for JSON Lines, whose first field may well be a list called `items`."""
    first, _, rest = head.lstrip().partition("\n")
    if rest.strip() and isinstance(_parsed(first), dict):
        return None
    return _ARRAY.match(head) or _SPREAD.match(head)


def _parsed(line: str) -> Any:
    if line == unpacking.TOO_LONG.decode().strip():
        return BadRow(f"it has over {MAX_ROW_SIZE:,} characters")
    try:
        return checked(_DECODER.decode(line.lstrip("\ufeff")), line)
    except RecursionError:
        return BadRow(_TOO_DEEP)
    except ValueError as error:
        return BadRow(f"it is not JSON, with one object on a line ({error!s:.80})")


def _values(held: str, text: TextIO, is_array: bool) -> Iterator[tuple[Any, int]]:
    """Nothing marks where the next value starts, so a damaged one ends the file."""
    start = 0
    for number in itertools.count(1):
        while True:
            start = _BETWEEN.match(held, start).end()  # type: ignore[union-attr]
            if is_array and held.startswith("]", start):
                if not _ENDING.fullmatch(held[start + 1 :] + text.read(HEAD_CHARACTERS)):
                    raise BadFile("it goes on after its JSON array (save it as JSON Lines)")
                return
            try:
                value, stop = _DECODER.raw_decode(held, start)
                break
            except RecursionError:
                raise BadFile(f"at row {number:,}, {_TOO_DEEP}") from None
            except ValueError as error:
                left = len(held) - start
                more = text.read(max(HEAD_CHARACTERS, left)) if left < MAX_ROW_SIZE else ""
                if not more and not left and not is_array:
                    return
                if not more:
                    raise BadFile(
                        f"its JSON is damaged at row {number:,}, or that has over "
                        f"{MAX_ROW_SIZE:,} characters ({getattr(error, 'msg', error)})"
                    ) from None
                held, start = held[start:] + more, 0
        yield checked(value, held[start:stop]), stop - start
        start = stop


def checked(value: Any, source: str) -> Any:
    if not isinstance(value, dict | str):
        return BadRow("it is not a JSON object")
    level: list[Any] = [value] if source.count("{") + source.count("[") > MAX_NESTING else []
    for _ in range(MAX_NESTING if level else 0):
        inner = (found.values() if isinstance(found, dict) else found for found in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    return BadRow(_TOO_DEEP) if level else value

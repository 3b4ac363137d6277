"""From a file as it was saved, in any compression and encoding, to bytes or text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TextIO

import filetype
import google_crc32c
import numpy as np
import pyarrow as pa

from tpuflow.core import decoding
from tpuflow.data.formats.contract import MAX_ROW_SIZE, BadFile, ByteRange, Opened

DAMAGE = (
    *(EOFError, OSError, UnicodeError, zlib.error, lzma.LZMAError),
    *(zipfile.BadZipFile, tarfile.TarError, pa.ArrowException),
)
TOO_LONG = b"\0too long\n"  # stands for a line that is over the limit
BLOCK_BYTES = 2**20
PIECES_AT_ONCE = 2
_WORKBOOK = "it is an Excel workbook (save it as .xlsx, with no password)"


def _unzipped(file: Any) -> Any:
    archive = zipfile.ZipFile(file)
    names = [n for n in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX|$)", n)]
    if any(name.startswith("xl/") for name in names):
        raise BadFile(_WORKBOOK)
    if len(names) != 1 or archive.getinfo(names[0]).flag_bits & 1:
        raise BadFile("it is a zip archive of several files, or with a password (unpack it)")
    try:
        return archive.open(names[0])
    except NotImplementedError:
        raise BadFile(
            "it is zipped in a way that cannot be read, as Deflate64 (unpack it)"
        ) from None


UNPACKERS: dict[str, Callable[[Any], Any]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": lambda file: pa.CompressedInputStream(io.BufferedReader(_Borrowed(file)), "zstd"),
    "zip": _unzipped,
}


def is_packed(file: Any) -> bool:
    return _packing(file) in UNPACKERS


def unpacked(file: Any) -> io.BufferedReader:
    return io.BufferedReader(UNPACKERS.get(_packing(file), _Borrowed)(file), 2**16)


def start_of(file: Any, size: int) -> bytes:
    """As much of it as can be unpacked. The reader of the rows meets any damage again."""
    content, start = unpacked(file), b""
    try:
        while len(start) < size and (more := content.read1(size - len(start))):
            start += more
    except DAMAGE as error:
        if getattr(error, "errno", None):
            raise
    return start


def encoding_of(opened: Opened) -> str:
    start = start_of(opened.file, BLOCK_BYTES)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise BadFile(_WORKBOOK)
    end = len(start)
    while len(start) == BLOCK_BYTES and end and start[end - 1] > 127:  # within a character
        end -= 4
    return decoding.encoding_of(start[:end], opened.encoding)


def blocks(opened: Opened, encoding: str) -> Iterator[bytes]:
    """The text of the file or of its cut, as UTF-8 with plain line ends."""
    if cut := opened.cut:
        opened.file.seek(cut.start)
        return decoded(io.BufferedReader(_Borrowed(opened.file, cut.stop - cut.start)), encoding)
    return decoded(unpacked(opened.file), encoding)


def decoded(content: Any, encoding: str) -> Iterator[bytes]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line, is_first = 1, True
    while True:
        block = content.read1(BLOCK_BYTES)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            raise BadFile(
                f"line {line:,} has the byte 0x{error.object[error.start]:02x}, which is not "
                f"{codecs.lookup(encoding).name} (save it as UTF-8, or set data.encoding)"
            ) from None
        yield (encoded := (text.removeprefix("\ufeff") if is_first else text).encode())
        line, is_first = line + int(np.count_nonzero(np.frombuffer(encoded, np.uint8) == 10)), False
        if not block:
            return


def whole_lines(found: Iterator[bytes]) -> Iterator[bytes]:
    """Blocks that each end with a line."""
    held, is_too_long = b"", False
    for block in found:
        if end := block.rfind(b"\n") + 1:
            first = block.index(b"\n") + 1
            if is_too_long or len(held) + first > MAX_ROW_SIZE:
                yield TOO_LONG + block[first:end]
            else:
                yield held + memoryview(block)[:end]
            held, is_too_long = block[end:], False
        elif not (is_too_long := is_too_long or len(held) > MAX_ROW_SIZE):
            held += block
    if held:
        yield TOO_LONG if len(held) > MAX_ROW_SIZE else held + b"\n"


def filled_lines(found: Iterator[bytes]) -> Iterator[str]:
    """The lines that hold more than spaces, without their ends."""
    for block in whole_lines(found):
        yield from filter(str.strip, filter(None, block.decode().split("\n")))


def text_of(opened: Opened) -> TextIO:
    content = io.BufferedReader(_Joined(blocks(opened, encoding_of(opened))), 2**16)
    return io.TextIOWrapper(content, "utf-8", newline="\n")


def cuts_at_lines(
    opened: Opened, size: int, whole_rows: Callable[[bytes, Iterator[bytes], bool], tuple[int, int]]
) -> Iterator[ByteRange]:
    """`whole_rows` gives the bytes and the rows that are whole in a piece.

    It gets the piece, the piece's text in blocks, and whether it is the first.
    """
    file, start, first = opened.file, 0, 1
    if (
        is_packed(file)
        or len("\n".encode(encoding := encoding_of(opened)).strip(b"\xef\xbb\xbf")) > 1
    ):
        return

    def examine(piece: bytes, is_start: bool) -> tuple[int, int, str]:
        # All of it, for a file with a bad byte is read whole, so that the byte's line is known.
        text = list(decoded(io.BytesIO(piece), encoding))
        length, rows = whole_rows(piece, iter(text), is_start)
        # Two CRCs tell a change far faster than a hash, and more surely than a bucket's one does.
        return length, rows, f"{google_crc32c.value(piece[:length])} {zlib.crc32(piece[:length])}"

    # Most pieces end with a row, so the next is begun on that guess, and dropped if it was wrong.
    with ThreadPoolExecutor(PIECES_AT_ONCE) as pool:
        ahead, guess = dict[int, Future[tuple[int, int, str]]](), 0
        while True:
            if start not in ahead:
                ahead, guess = {}, start
            while len(ahead) < PIECES_AT_ONCE and (piece := _piece(file, guess, size)):
                ahead[guess], guess = pool.submit(examine, piece, not guess), guess + len(piece)
            if not ahead:
                return
            length, rows, digest = ahead.pop(start).result()
            yield ByteRange(start, start + length, first, f"{digest} {encoding}")
            start, first = start + length, first + rows


def _piece(file: Any, start: int, size: int) -> bytes:
    """So many bytes, and the rest of their last line."""
    file.seek(start)
    chunks = [file.read(size)]
    while not chunks[-1].endswith(b"\n") and (more := file.read(2**16)):
        chunks.append(more[: more.find(b"\n") + 1] or more)
        if len(chunks) * 2**16 > 4 * MAX_ROW_SIZE:
            raise BadFile("it has no line ends")
    return b"".join(chunks)


def _packing(file: Any) -> str:
    file.seek(0)
    found = filetype.archive_match(start) if (start := file.read(8)) else None
    file.seek(0)
    return found.extension if found else ""


class _Borrowed(io.RawIOBase):
    """Leaves the file open when the reader around it is dropped."""

    def __init__(self, file: Any, size: int = sys.maxsize) -> None:
        self._file, self._left = file, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._file.readinto(memoryview(buffer)[: self._left])
        self._left -= size
        return size


class _Joined(io.RawIOBase):
    def __init__(self, found: Iterator[bytes]) -> None:
        self._blocks, self._held = filter(None, found), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        held = self._held or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(held))
        buffer[:size], self._held = held[:size], held[size:]
        return size

"""From a file as it was saved, in any compression and encoding, to bytes or text."""

import bz2
import codecs
import gzip
import hashlib
import io
import itertools
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import pyarrow as pa

from tpuflow.components.prepare.formats.contract import MAX_ROW_SIZE, BadFile, Cut, Opened

DAMAGE = (
    *(EOFError, OSError, UnicodeError, zlib.error, lzma.LZMAError),
    *(zipfile.BadZipFile, tarfile.TarError, pa.ArrowException),
)
TOO_LONG = "\0too long\n"  # stands for a line that is over the limit
_SAMPLE_BYTES = 2**16


def _unzipped(file: Any) -> Any:
    archive = zipfile.ZipFile(file)
    names = [n for n in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX|$)", n)]
    if any(name.startswith("xl/") for name in names):
        raise BadFile("it is an Excel workbook (save it as CSV)")
    if len(names) != 1 or archive.getinfo(names[0]).flag_bits & 1:
        raise BadFile("it is a zip archive of several files, or with a password (unpack it)")
    try:
        return archive.open(names[0])
    except NotImplementedError:
        raise BadFile(
            "it is zipped in a way that cannot be read, as Deflate64 (unpack it)"
        ) from None


UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
    b"PK\x03\x04": _unzipped,
}


def is_packed(file: Any) -> bool:
    return _start(file).startswith(tuple(UNPACKERS))


def unpacked(file: Any) -> io.BufferedReader:
    start = _start(file)
    unpack = next((UNPACKERS[magic] for magic in UNPACKERS if start.startswith(magic)), None)
    return io.BufferedReader(unpack(file) if unpack else _Borrowed(file), _SAMPLE_BYTES)


def decoded(file: Any, encoding: str) -> TextIO:
    content = unpacked(file)
    head = content.peek(_SAMPLE_BYTES)
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        raise BadFile("it is an Excel workbook (save it as CSV)")
    if wide := _wide_encoding(head):
        return io.TextIOWrapper(content, wide)
    as_utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
    strange = re.findall("[\udc80-\udcff]+", as_utf8)
    if strange and encoding:
        return io.TextIOWrapper(content, encoding)
    # Western text has accents one or two at a time. Other scripts have whole words of such bytes.
    if sum(len(run) for run in strange if len(run) > 2) > max(16, sum(map(len, strange)) / 4):
        raise BadFile("it is not Unicode or Windows-1252 (save it as UTF-8, or set data.encoding)")
    return io.TextIOWrapper(content, "utf-8-sig", _fallback(encoding or "cp1252"))


def lines_of(text: TextIO) -> Iterator[str]:
    while line := text.readline(MAX_ROW_SIZE):
        if len(line) == MAX_ROW_SIZE and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = text.readline(MAX_ROW_SIZE)
            line = TOO_LONG
        yield line


def lines_after(head: str, rest: TextIO) -> Iterator[str]:
    """All lines of a text whose start has been read already."""
    if not head.endswith("\n"):
        head += next(lines_of(rest), "")
    return itertools.chain(lines_of(io.StringIO(head)), lines_of(rest))


def text_of(opened: Opened) -> TextIO:
    """The text of the file, or of its cut."""
    if not (cut := opened.cut):
        return decoded(opened.file, opened.encoding)
    opened.file.seek(cut.start)
    content = opened.file.read(cut.stop - cut.start)
    return decoded(io.BytesIO(content), opened.encoding)


def cuts_at_lines(
    opened: Opened, size: int, whole_rows: Callable[[bytes, bool], tuple[int, int]]
) -> Iterator[Cut]:
    """`whole_rows` gives the bytes and the rows that are whole in a piece, the first or a later."""
    file, start, first = opened.file, 0, 1
    if is_packed(file) or _wide_encoding(file.read(_SAMPLE_BYTES)):
        return
    while file.seek(start) is not None and (piece := file.read(size)):
        while not piece.endswith(b"\n") and (more := file.read(_SAMPLE_BYTES)):
            piece += more[: more.find(b"\n") + 1] or more
            if len(piece) > size + 4 * MAX_ROW_SIZE:
                raise BadFile("it has no line ends")
        length, rows = whole_rows(piece, not start)
        yield Cut(start, start + length, first, hashlib.sha256(piece[:length]).hexdigest()[:32])
        start, first = start + length, first + rows


def _start(file: Any) -> bytes:
    file.seek(0)
    start = file.read(8)
    file.seek(0)
    return start


def _wide_encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[0:512:2], head[1:512:2]
    if odd.count(0) > len(odd) / 2 and 0 not in even:
        return "utf-16-le"
    return "utf-16-be" if even.count(0) > len(even) / 2 and 0 not in odd else ""


def _fallback(encoding: str) -> str:
    """Name an error handler that reads what is not UTF-8 in another encoding."""

    def handle(error: Any) -> tuple[str, int]:
        return error.object[error.start : error.end].decode(encoding, "replace"), error.end

    codecs.register_error(f"tpuflow.{encoding}", handle)
    return f"tpuflow.{encoding}"


class _Borrowed(io.RawIOBase):
    """Leaves the file open when the reader around it is dropped."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(buffer)

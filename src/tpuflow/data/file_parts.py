"""Divides files of rows into parts of a like size, and reads them."""

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import pyarrow as pa

from tpuflow.core import storage
from tpuflow.core.manifests import Manifest
from tpuflow.core.progress import Progress
from tpuflow.data import folder_formats, formats
from tpuflow.data.file_splits import by_split
from tpuflow.data.formats.contract import BadFile, Batch, ByteRange, Opened
from tpuflow.data.formats.unpacking import DAMAGE
from tpuflow.data.grouping import grouped
from tpuflow.data.memo import remembered
from tpuflow.data.sources.contract import Divided, InputSplit, Item, Records, Request, Row
from tpuflow.runs import listing
from tpuflow.runs.listing import Listed

PART_BYTES = 32 * 2**20
MAX_PART_FILES = 2048
WHOLE_LOCAL_BYTES = 8 * 2**20


class FileSplit(NamedTuple):
    """A file, or some whole rows of a large one."""

    file: Listed
    size: int
    cut: ByteRange | None = None

    @property
    def name(self) -> str:
        return listing.as_text(self.file.path)

    @property
    def identity(self) -> Any:
        """Stays the same when rows are added to the end of a text file."""
        return self.name, self.cut, "" if self.cut and self.cut.digest else self.file.digest

    def read(
        self, request: Request, reader: Callable[[Records], Iterable[Item]]
    ) -> Iterator[Item | Row]:
        def records(opened: Opened) -> Iterable[Item]:
            is_plain = format_name(request, self, opened) == formats.PLAIN
            return reader(Records(batches(request, self, opened), opened if is_plain else None))

        return read(request, self, records)


class ByteRanges(Manifest):
    FORMAT = "cuts"

    cuts: tuple[ByteRange, ...]


def divided(request: Request, files: Sequence[Listed]) -> Divided:
    return {name: _divide(request, name, found) for name, found in by_split(request, files).items()}


def _divide(request: Request, split: str, files: Sequence[Listed]) -> list[list[InputSplit]]:
    small = [file for file in files if not _is_large(file)]
    groups = grouped(request, split, small, lambda f: max(f.size / PART_BYTES, 1 / MAX_PART_FILES))
    parts: list[list[InputSplit]] = [
        [FileSplit(file, file.size) for file in group] for group in groups
    ]
    with ThreadPoolExecutor(4) as pool:
        for cut_up in pool.map(functools.partial(_cut, request), filter(_is_large, files)):
            parts += [[file_split] for file_split in cut_up]
    return parts


def format_name(request: Request, file_split: FileSplit, opened: Opened) -> str:
    return formats.name_of(
        file_split.file.path, opened.file, request.processor.packs, request.is_one_file
    )


def batches(request: Request, file_split: FileSplit, opened: Opened) -> Iterator[Batch]:
    """Folders such as `country=US` give columns, as Spark and Arrow mean them to."""
    given = request.partitions | folder_formats.partitions(file_split.name.split("/")[:-1])
    for batch in formats.module_of(format_name(request, file_split, opened)).batches(opened):
        if given and isinstance(rows := batch.content, list):
            records = [given | row if isinstance(row, dict) else row for row in rows]
            batch = dataclasses.replace(batch, content=records)
        elif given:
            values = {name: pa.scalar(value, pa.string()) for name, value in given.items()}
            constants = {name: pa.repeat(value, len(batch)) for name, value in values.items()}
            batch = dataclasses.replace(batch, content={**constants, **dict(batch.content)})
        yield batch


def read(
    request: Request, file_split: FileSplit, reader: Callable[[Opened], Iterable[Item]]
) -> Iterator[Item | Row]:
    """Yield what `reader` makes of it. A row with an error stands for what cannot be read."""
    try:
        with _opened(request, file_split) as opened:
            yield from reader(opened)
    except (BadFile, *DAMAGE) as error:
        if getattr(error, "errno", None) or isinstance(error, MemoryError):  # no fault of the file
            raise
        why = error if isinstance(error, BadFile) else f"it is cut short or damaged ({error})"
        place = f"{file_split.name}:{file_split.cut.first}-" if file_split.cut else file_split.name
        yield Row(place, None, error=str(why), lost_bytes=max(1, file_split.size))


@contextlib.contextmanager
def _opened(request: Request, file_split: FileSplit) -> Iterator[Opened]:
    file, folder, encoding = file_split.file, request.folder, request.data.encoding
    how = request.headers, request.data.sheet, request.predicting
    if file.digest == listing.UNREADABLE:
        raise BadFile("the file cannot be opened")
    # From a bucket, one request is quickest. On a disk, a sample then need not read it all.
    if not _is_large(file) and (file.size <= WHOLE_LOCAL_BYTES or not storage.is_local(folder)):
        yield Opened(io.BytesIO(listing.read_listed(folder, file)), encoding, None, *how)
        return
    listing.check_unchanged(folder, file)
    with storage.open_file(storage.join(folder, file.path)) as source:
        try:
            yield Opened(source, encoding, file_split.cut, *how)
        finally:
            listing.check_unchanged(folder, file)


def _is_large(file: Listed) -> bool:
    return file.size > 2 * PART_BYTES


def _cut(request: Request, file: Listed) -> list[FileSplit]:
    whole = FileSplit(file, file.size)

    def cuts_in(opened: Opened) -> Iterator[ByteRange]:
        return formats.module_of(format_name(request, whole, opened)).cuts(opened, PART_BYTES)

    def find_cuts() -> ByteRanges:
        meter = Progress(f"dividing {whole.name}, part", -(-file.size // PART_BYTES))
        found = []
        for cut in read(request, whole, cuts_in):
            if isinstance(cut, Row):
                return ByteRanges(cuts=())  # reading it whole gets as far as can be
            found.append(cut)
            meter.advance()
        return ByteRanges(cuts=tuple(found))

    about = file.digest, formats.format_name(file.path), request.reading, PART_BYTES
    cuts = remembered(request.layout, ByteRanges, about, find_cuts).cuts
    return [FileSplit(file, file.size // len(cuts), cut) for cut in cuts] or [whole]

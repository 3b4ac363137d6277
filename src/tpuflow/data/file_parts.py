"""Divides files of rows into parts of a like size, and reads them."""

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from tpuflow.core import storage
from tpuflow.core.manifests import Manifest
from tpuflow.core.progress import Progress
from tpuflow.data import folder_formats, formats
from tpuflow.data.formats.contract import BadFile, Batch, Cut, Opened
from tpuflow.data.formats.unpacking import DAMAGE
from tpuflow.data.grouping import grouped
from tpuflow.data.memo import remembered
from tpuflow.data.sources.contract import Request, Row
from tpuflow.runs import listing
from tpuflow.runs.listing import Listed

PART_BYTES = 32 * 2**20
MAX_PART_FILES = 2048
Item = TypeVar("Item")


class Stretch(NamedTuple):
    """A file, or some whole rows of a large one."""

    file: Listed
    size: int
    cut: Cut | None = None

    @property
    def name(self) -> str:
        return listing.as_text(self.file.path)

    @property
    def identity(self) -> Any:
        """Stays the same when rows are added to the end of a text file."""
        return self.name, self.cut, "" if self.cut and self.cut.digest else self.file.digest


class Cuts(Manifest):
    FORMAT = "cuts"

    cuts: tuple[Cut, ...]


def divide(request: Request, split: str, files: Sequence[Listed]) -> list[list[Stretch]]:
    small = [file for file in files if not _is_large(file)]
    groups = grouped(request, split, small, lambda f: max(f.size / PART_BYTES, 1 / MAX_PART_FILES))
    parts = [[Stretch(file, file.size) for file in group] for group in groups]
    with ThreadPoolExecutor(4) as pool:
        for stretches in pool.map(functools.partial(_cut, request), filter(_is_large, files)):
            parts += [[stretch] for stretch in stretches]
    return parts


def format_name(request: Request, stretch: Stretch, opened: Opened) -> str:
    return formats.name_of(stretch.file.path, opened.file, request.form, request.is_one_file)


def batches(request: Request, stretch: Stretch, opened: Opened) -> Iterator[Batch]:
    """Folders such as `country=US` give columns, as Spark and Arrow mean them to."""
    given = request.partitions | folder_formats.partitions(stretch.name.split("/")[:-1])
    for batch in formats.module_of(format_name(request, stretch, opened)).batches(opened):
        if given and isinstance(rows := batch.content, list):
            records = [given | row if isinstance(row, dict) else row for row in rows]
            batch = dataclasses.replace(batch, content=records)
        elif given:
            values = {name: pa.scalar(value, pa.string()) for name, value in given.items()}
            constants = {name: pa.repeat(value, len(batch)) for name, value in values.items()}
            batch = dataclasses.replace(batch, content={**constants, **dict(batch.content)})
        yield batch


def read(
    request: Request, stretch: Stretch, reader: Callable[[Opened], Iterable[Item]]
) -> Iterator[Item | Row]:
    """Yield what `reader` makes of it. A row with an error stands for what cannot be read."""
    try:
        with _opened(request, stretch) as opened:
            yield from reader(opened)
    except (BadFile, *DAMAGE) as error:
        if getattr(error, "errno", None) or isinstance(error, MemoryError):  # no fault of the file
            raise
        why = error if isinstance(error, BadFile) else f"it is cut short or damaged ({error})"
        place = f"{stretch.name}:{stretch.cut.first}-" if stretch.cut else stretch.name
        yield Row(place, None, error=str(why), lost_bytes=max(1, stretch.size))


@contextlib.contextmanager
def _opened(request: Request, stretch: Stretch) -> Iterator[Opened]:
    file, folder, encoding = stretch.file, request.folder, request.data.encoding
    if file.digest == listing.UNREADABLE:
        raise BadFile("the file cannot be opened")
    if not _is_large(file):
        yield Opened(io.BytesIO(listing.read_listed(folder, file)), encoding, None, request.headers)
        return
    listing.check_unchanged(folder, file)
    with storage.open_file(storage.join(folder, file.path)) as source:
        try:
            yield Opened(source, encoding, stretch.cut, request.headers)
        finally:
            listing.check_unchanged(folder, file)


def _is_large(file: Listed) -> bool:
    return file.size > 2 * PART_BYTES


def _cut(request: Request, file: Listed) -> list[Stretch]:
    whole = Stretch(file, file.size)

    def cuts_in(opened: Opened) -> Iterator[Cut]:
        return formats.module_of(format_name(request, whole, opened)).cuts(opened, PART_BYTES)

    def find_cuts() -> Cuts:
        meter = Progress(f"dividing {whole.name}, part", -(-file.size // PART_BYTES))
        found = []
        for cut in read(request, whole, cuts_in):
            if isinstance(cut, Row):
                return Cuts(cuts=())  # reading it whole gets as far as can be
            found.append(cut)
            meter.advance()
        return Cuts(cuts=tuple(found))

    about = file.digest, formats.format_name(file.path), request.reading, PART_BYTES
    cuts = remembered(request.layout, Cuts, about, find_cuts).cuts
    return [Stretch(file, file.size // len(cuts), cut) for cut in cuts] or [whole]

"""A class of the user's own that gives rows. They are kept as Parquet, and read as files are."""

import copy
import dataclasses
import inspect
import io
import itertools
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tpuflow.core import storage, user_code
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import Manifest, fingerprint
from tpuflow.core.progress import Progress
from tpuflow.core.schema import Schema
from tpuflow.data import file_parts
from tpuflow.data.sources.contract import Contents, InputSplit, Request
from tpuflow.runs import listing, reuse
from tpuflow.runs.reuse import Stamp

FETCHERS = 4
BATCH_ROWS, FILE_BYTES = 512, 2**25
_ARROW = pa.Table, pa.RecordBatch
_PART = re.compile(r"\w[\w.=-]{0,99}")


class Parts(Manifest):
    FORMAT = "parts"

    stamps: dict[str, str]  # by name. Each changes with the part's version, and with the code


class Reading(Manifest):
    """Says which attempt has read a part to its end."""

    FORMAT = "reading"

    start: str
    stamps: tuple[Stamp, ...] = ()  # of its files


@dataclasses.dataclass(frozen=True)
class _Fetched:
    """Named by its part, for its file's name differs with each attempt, and ids must not."""

    file: InputSplit

    @property
    def name(self) -> str:
        part, _, file = self.file.name.partition("/")
        number = int(file.removesuffix(".parquet").rpartition("-")[2])
        return f"{part}#{number + 1}" if number else part

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "file"), name)


def snapshot(request: Request) -> str:
    key, name = request.key, request.location
    with user_code.blamed(key, f"{name}.parts"):
        source = _opened(request)
        versions = source.parts(date=request.date) if takes_date(name, key) else source.parts()
    if not isinstance(versions, Mapping) or not all(
        isinstance(n, str) and _PART.fullmatch(n) for n in versions
    ):
        raise InputError(
            f"{key}: {name}.parts should give a dict from each part's name to its version, as in "
            '{"train": "2026-01-31"}. A name is a string of letters, digits, dots and hyphens.'
        )
    code = user_code.fingerprint(name, key) + " nested" * request.processor.keeps_shapes
    parts = Parts(stamps={n: fingerprint(code, str(v))[:12] for n, v in versions.items()})
    parts.write(request.layout.snapshot(f"parts-{fingerprint(name, parts)}.json"))
    return fingerprint(name, parts)


def contents(request: Request, snapshot: str, wanted: Schema | None) -> Contents:
    request.refuse_file_settings(request.location)
    stamps = Parts.read(request.layout.snapshot(f"parts-{snapshot}.json")).stamps
    folder = request.layout.fetched(fingerprint(request.location))

    meter = Progress(f"reading {request.location}, rows", 0)
    with ThreadPoolExecutor(FETCHERS) as pool:
        starts = set(pool.map(lambda n: _fetch(request, folder, n, stamps[n], meter), stamps))

    def is_current(path: str) -> bool:
        return path.rpartition("-")[0] in starts

    name, count = listing.take_listing(folder, request.layout, is_current) if stamps else ("", 0)
    if not count:
        raise InputError(f"{request.key}: {request.location} gives no rows. Name other data.")
    request = dataclasses.replace(request, location=folder)
    files = [file for file in listing.read_listing(request.layout, name) if file.digest]
    divided: Any = {
        split: [list(map(_Fetched, part)) for part in parts]
        for split, parts in file_parts.divided(request, files).items()
    }
    return request.processor.contents(request, divided, wanted)


def takes_date(location: str, key: str) -> bool:
    parts_on = getattr(user_code.find(location, key), "parts", None)
    return callable(parts_on) and "date" in inspect.signature(parts_on).parameters


def _opened(request: Request) -> Any:
    kind = user_code.find(request.location, request.key)
    if not isinstance(kind, type) or not (hasattr(kind, "parts") and hasattr(kind, "rows")):
        raise InputError(
            f"{request.key}: {request.location} is no source. Write a class with the methods "
            "parts(self) and rows(self, part)."
        )
    return kind()


def _fetch(request: Request, folder: str, name: str, stamp: str, meter: Progress) -> str:
    """Return how its files' paths start. Of runs that read it at once, the first to end wins."""
    done, draft = (
        storage.join(folder, name, f".{stamp}.json"),
        f"{name}/{stamp}{secrets.token_hex(4)}",
    )

    def file(start: str, number: int) -> str:
        return storage.join(folder, f"{start}-{number:06}.parquet")

    def whole() -> str:
        known = reuse.find(Reading, done)
        stamps = {file(known.start, n): it for n, it in enumerate(known.stamps)} if known else {}
        return known.start if known and not reuse.changed(stamps) else ""

    if start := whole():
        return start
    stamps = []
    for number, table in enumerate(_tables(request, name, meter)):
        pq.write_table(table, content := io.BytesIO(), compression="zstd")
        stamps.append(Stamp.written(file(draft, number), content))
    reading = Reading(start=draft, stamps=tuple(stamps))
    if not storage.create(done, reading.to_bytes()) and not whole():
        reading.write(done)
    return Reading.read(done).start


def _tables(request: Request, part: str, meter: Progress) -> Iterator[pa.Table]:
    held, size = list[pa.Table](), 0
    with user_code.blamed(request.key, f"{request.location}.rows({part!r})"):
        for batch in _batches(_opened(request).rows(part), request.processor.keeps_shapes):
            held.append(batch)
            meter.advance(len(batch))
            if (size := size + held[-1].nbytes) >= FILE_BYTES:
                yield pa.concat_tables(held, promote_options="permissive")
                held, size = [], 0
        if held:
            yield pa.concat_tables(held, promote_options="permissive")


def _batches(found: Iterable[Any], keeps_shapes: bool) -> Iterator[pa.Table]:
    for are_arrow, run in itertools.groupby(found, lambda it: isinstance(it, _ARROW)):
        if are_arrow:
            yield from filter(len, map(pa.table, run))
            continue
        rows = (_copied(row, keeps_shapes) for row in run)
        while batch := list(itertools.islice(rows, BATCH_ROWS)):
            yield _table(batch)


def _table(rows: list[dict[str, Any]]) -> pa.Table:
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: [row.get(name) for row in rows] for name in names})


def _copied(row: Any, keeps_shapes: bool) -> dict[str, Any]:
    """At once, since the source may go on to reuse its arrays or close its files."""
    if not isinstance(row, Mapping):
        raise TypeError(
            f"a row should be a dict of columns or an Arrow batch, and not a {type(row).__name__}"
        )
    return {name: _plain(value, keeps_shapes) for name, value in row.items()}


def _plain(value: Any, keeps_shapes: bool) -> Any:
    """An array becomes a list, and a Pillow image a PNG file."""
    if hasattr(value, "getbands"):
        value.save(content := io.BytesIO(), "PNG")
        return content.getvalue()
    if not getattr(value, "ndim", 0):
        return copy.deepcopy(value)
    return (value if keeps_shapes else value.ravel()).tolist()

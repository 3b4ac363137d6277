"""A stored list of a folder's files and their digests, so that later steps see the same folder."""

import functools
import hashlib
import io
import posixpath
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tpuflow.core import locations, storage
from tpuflow.core.errors import InputError
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import check_version
from tpuflow.core.progress import Progress
from tpuflow.core.storage.base import File

MAX_FILES = 50_000_000
_FILES_AT_ONCE = 1024
FORMAT_VERSION = 1
_SCHEMA = pa.schema(
    {"path": pa.binary(), "digest": pa.string(), "size": pa.int64(), "modified": pa.int64()},
    {"format": "tpuflow.listing", "format_version": str(FORMAT_VERSION)},
)
UNREADABLE = "unreadable"  # in place of a digest: its reader rejects the file by name


class Listed(NamedTuple):
    path: str
    digest: str  # empty for a file that is not data
    size: int = 0
    modified: int = 0


def folder_of(location: str) -> str:
    """The folder that the paths in a location's listing start from."""
    path = locations.split_glob(location)[0]
    return posixpath.dirname(path) if storage.is_file(path) else path


def take_listing(location: str, layout: Layout, is_data: Callable[[str], bool]) -> tuple[str, int]:
    """List a folder, a glob or one file. Return a fingerprint, and how many files are data."""
    files, folder, pattern = [], folder_of(location), locations.split_glob(location)[1]
    if storage.is_file(location):
        found_files = iter([storage.stat(location)])
    else:
        found_files = storage.walk(folder, skip=layout.root)
    if pattern:
        matches = _matcher(pattern)
        found_files = (file for file in found_files if matches(file.path))
    for file in found_files:
        files.append(file)
        if len(files) > MAX_FILES:
            raise InputError(f"{folder} has over {MAX_FILES:,} files. Pack them into shards.")
    files.sort()

    def digest(file: File) -> str:
        return _digest(folder, file) if is_data(file.path) else ""

    progress, digests = Progress("checking files", len(files)), list[str]()
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(files), _FILES_AT_ONCE):
            digests += pool.map(digest, files[start : start + _FILES_AT_ONCE])
            progress.advance(len(digests) - start)

    listed = [Listed(f.path, d, f.size, f.modified) for f, d in zip(files, digests, strict=True)]
    return store_listing(layout, listed), sum(map(bool, digests))


def store_listing(layout: Layout, files: Sequence[Listed], purpose: str = "") -> str:
    # Bytes, because a file's name need not be valid text.
    paths = [file.path.encode(errors="surrogateescape") for file in files]
    whole = hashlib.sha256()
    for path, file in zip(paths, files, strict=True):
        if file.digest:
            whole.update(path + b"\0" + file.digest.encode() + b"\0")
    name, content = f"{purpose}-{whole.hexdigest()[:32]}".lstrip("-"), io.BytesIO()
    rest = [[getattr(file, field) for file in files] for field in Listed._fields[1:]]
    pq.write_table(pa.table([paths, *rest], schema=_SCHEMA), content)
    storage.write(layout.listing(name), content.getvalue())
    return name


def read_listing(layout: Layout, name: str) -> list[Listed]:
    with storage.open_file(uri := layout.listing(name)) as file:
        table = pq.ParquetFile(file).read()
    check_version(uri, "listing", int(table.schema.metadata[b"format_version"]), FORMAT_VERSION)
    rows = zip(*table.select(Listed._fields).to_pydict().values(), strict=True)
    return [Listed(path.decode(errors="surrogateescape"), *rest) for path, *rest in rows]


def read_listed(folder: str, file: Listed) -> bytes:
    """A file that has changed is refused, for its rows would be stored under the old digest."""
    uri = storage.join(folder, file.path)
    content = storage.read(uri)
    size, is_versioned, _ = file.digest.partition("-")
    if is_versioned:
        unchanged = len(content) == int(size)
    else:
        unchanged = hashlib.sha256(content).hexdigest().startswith(file.digest)
    if not unchanged:
        raise _changed(uri)
    return content


def check_unchanged(folder: str, file: Listed) -> None:
    uri = storage.join(folder, file.path)
    now = storage.stat(uri)._replace(path=file.path)
    is_untouched = not now.version and (now.size, now.modified) == (file.size, file.modified)
    if not is_untouched and _digest_once(folder, now) != file.digest:
        raise _changed(uri)


def as_text(path: str) -> str:
    """Spell a name that is not UTF-8 with escapes, so that it can be stored."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def is_hidden(path: str) -> bool:
    return any(name.startswith(".") or name == "__MACOSX" for name in path.split("/"))


def _digest(folder: str, file: File) -> str:
    if file.version:
        return f"{file.size}-{file.version}"
    try:
        with storage.open_file(storage.join(folder, file.path)) as content:
            return hashlib.file_digest(content, "sha256").hexdigest()[:32]  # type: ignore[call-overload]
    except OSError:
        return UNREADABLE


_digest_once = functools.lru_cache(64)(_digest)


def _matcher(pattern: str) -> Callable[[str], object]:
    """A folder that matches brings all that is in it."""
    from fsspec.utils import glob_translate

    try:
        forms = f"{glob_translate(pattern)}|{glob_translate(f'{pattern}/**')}"
    except ValueError:
        raise InputError(f"In {pattern!r:.80}, ** must stand alone between slashes.") from None
    return re.compile(forms).match


def _changed(uri: str) -> InputError:
    return InputError(f"{uri} changed while the run was reading it. Run again once it is whole.")

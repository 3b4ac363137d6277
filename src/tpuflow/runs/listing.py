"""A stored list of a folder's files and their digests, so that later steps see the same folder."""

import base64
import functools
import hashlib
import io
import posixpath
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import google_crc32c
import pyarrow as pa
import pyarrow.parquet as pq

from tpuflow.config import locations
from tpuflow.core import parquet_file, storage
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
_GONE = "gone"  # as when its uploader has renamed it since it was listed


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
    """Return a fingerprint, and how many files are data."""
    listed = list_files(location, layout, is_data)
    return store_listing(layout, listed), sum(bool(file.digest) for file in listed)


def list_files(
    location: str,
    layout: Layout,
    is_data: Callable[[str], bool],
    is_wanted: Callable[[str], bool] = bool,
) -> list[Listed]:
    """List a folder, a glob or one file.

    `is_wanted` sees each path under the folder, even those that a glob leaves out.
    """
    files, folder, pattern = [], folder_of(location), locations.split_glob(location)[1]
    if storage.is_file(location):
        found_files = iter([storage.stat(location)])
    else:
        found_files = storage.walk(folder, skip=layout.root)
    matches = _matcher(pattern) if pattern else None
    for file in found_files:
        if not is_wanted(file.path) or (matches and not matches(file.path)):
            continue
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
    return [file for file in listed if file.digest != _GONE]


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
        table = parquet_file.opened(file).read(use_threads=False)
    check_version(uri, "listing", int(table.schema.metadata[b"format_version"]), FORMAT_VERSION)
    rows = zip(*table.select(Listed._fields).to_pydict().values(), strict=True)
    return [Listed(path.decode(errors="surrogateescape"), *rest) for path, *rest in rows]


def read_listed(folder: str, file: Listed) -> bytes:
    """A file that has changed is refused, for its rows would be stored under the old digest."""
    uri = storage.join(folder, file.path)
    content = storage.read(uri)
    _, is_versioned, version = file.digest.partition("-")
    if is_versioned:
        # A bucket's version is often one of these, which spares asking for it again.
        crc32c = base64.b64encode(google_crc32c.Checksum(content).digest()).decode()
        unchanged = version == crc32c or version.strip('"') == _md5(content)
        unchanged = unchanged or _digest(folder, storage.stat(uri)) == file.digest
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


def is_listing(uri: str) -> bool:
    try:
        with storage.open_file(uri) as file:
            return (pq.read_schema(file).metadata or {}).get(b"format") == b"tpuflow.listing"
    except (FileNotFoundError, pa.ArrowException):
        return False


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def as_text(path: str) -> str:
    """Spell a name that is not UTF-8 with escapes, so that it can be stored."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def is_hidden(path: str) -> bool:
    return any(name.startswith((".", "~$")) or name == "__MACOSX" for name in path.split("/"))


def _digest(folder: str, file: File) -> str:
    if file.version:
        return f"{file.size}-{file.version}"
    try:
        with storage.open_file(storage.join(folder, file.path)) as content:
            return hashlib.file_digest(content, "sha256").hexdigest()[:32]  # type: ignore[call-overload]
    except OSError as error:
        # A broken link has no time of change.
        return _GONE if isinstance(error, FileNotFoundError) and file.modified else UNREADABLE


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

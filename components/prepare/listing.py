"""A stored list of a folder's files and their digests, so that later steps see the same folder."""

import hashlib
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq

from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.layout import Layout
from tpuflow.core.progress import Progress
from tpuflow.core.storage.base import File

MAX_FILES = 50_000_000
_FILES_AT_ONCE = 1024
_SCHEMA = pa.schema([("path", pa.binary()), ("digest", pa.string())])

Listing = list[tuple[str, str]]  # path and digest; a file that is not data has no digest


def take_listing(folder: str, layout: Layout, is_data: Callable[[str], bool]) -> tuple[str, int]:
    """List a folder. Return the listing's fingerprint, and how many of the files are data."""
    files = []
    for file in storage.walk(folder, skip=layout.root):
        files.append(file)
        if len(files) > MAX_FILES:
            raise InputError(f"{folder} has over {MAX_FILES:,} files. Pack it as a TFDS dataset.")
    files.sort()

    def digest(file: File) -> str:
        return _digest(folder, file) if is_data(file.path) else ""

    progress, digests = Progress("checking files", len(files)), list[str]()
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(files), _FILES_AT_ONCE):
            digests += pool.map(digest, files[start : start + _FILES_AT_ONCE])
            progress.advance(len(digests) - start)

    # Bytes, because a file's name need not be valid text.
    paths = [file.path.encode(errors="surrogateescape") for file in files]
    whole = hashlib.sha256()
    for path, found in zip(paths, digests, strict=True):
        if found:
            whole.update(path + b"\0" + found.encode() + b"\0")
    name, content = whole.hexdigest()[:32], io.BytesIO()
    pq.write_table(pa.table([paths, digests], schema=_SCHEMA), content)
    storage.write(layout.listing(name), content.getvalue())
    return name, sum(map(bool, digests))


def read_listing(layout: Layout, name: str) -> Listing:
    with storage.open_file(layout.listing(name)) as file:
        paths, digests = pq.ParquetFile(file).read().to_pydict().values()
    return [(p.decode(errors="surrogateescape"), d) for p, d in zip(paths, digests, strict=True)]


def read_listed(folder: str, path: str, digest: str) -> bytes:
    """Read a file, unless it has changed, for its rows would be stored under the old digest."""
    uri = storage.join(folder, path)
    content = storage.read(uri)
    size, is_versioned, _ = digest.partition("-")
    if is_versioned:
        unchanged = len(content) == int(size)
    else:
        unchanged = hashlib.sha256(content).hexdigest().startswith(digest)
    if not unchanged:
        raise InputError(f"{uri} changed while the run was reading it. Run again once it is whole.")
    return content


def is_hidden(path: str) -> bool:
    return any(name.startswith(".") or name == "__MACOSX" for name in path.split("/"))


def _digest(folder: str, file: File) -> str:
    if file.version:
        return f"{file.size}-{file.version}"
    try:
        with storage.open_file(storage.join(folder, file.path)) as content:
            return hashlib.file_digest(content, "sha256").hexdigest()[:32]  # type: ignore[call-overload]
    except OSError:
        return "unreadable"  # its reader will reject it by name

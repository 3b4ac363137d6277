"""Files by URI, the same on every kind of storage."""

import contextlib
import functools
import io
import os
import pkgutil
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, cast

from tpuflow.core.errors import InputError
from tpuflow.core.storage import memory
from tpuflow.core.storage.base import File, Retention, Store

STORES = {
    "": "tpuflow.core.storage.folder:Folder",
    "gs": "tpuflow.core.storage.gcs:Gcs",
    "s3": "tpuflow.core.storage.s3:S3",
}


def scheme(uri: str) -> str:
    return uri.partition("://")[0] if "://" in uri else ""


def is_local(uri: str) -> bool:
    return not scheme(uri)


def orbax_can_use(uri: str) -> bool:
    """Elsewhere, arrays pass through a local folder, which only one host can write."""
    return scheme(uri) in ("", "gs")


def has_wildcard(uri: str) -> bool:
    return any(sign in uri for sign in "*?[")


def join(uri: str, *parts: str) -> str:
    return "/".join([uri.rstrip("/"), *parts])


def check_scheme(key: str, uri: str) -> None:
    if scheme(uri) not in STORES and not memory.holds(uri):
        known = " or ".join(f"{name}://" if name else "a folder" for name in STORES)
        raise InputError(f"{key}: cannot use {scheme(uri)}:// locations. Use {known}.")


@functools.cache
def _store_for(name: str) -> Store:
    check_scheme("storage", f"{name}://")
    kind = pkgutil.resolve_name(STORES[name])
    try:
        return kind()
    except Exception as error:  # a client looks for its credentials as it starts
        raise InputError(f"Cannot use {name}:// here: {error}") from None


def _store(uri: str) -> Store:
    return memory.Memory() if memory.holds(uri) else _store_for(scheme(uri))


def draft_for(uri: str) -> BinaryIO:
    """A file in which to build what is then stored there."""
    return io.BytesIO() if memory.holds(uri) else cast(BinaryIO, tempfile.TemporaryFile())


def exists(uri: str) -> bool:
    return _store(uri).exists(uri)


def is_file(uri: str) -> bool:
    return _store(uri).is_file(uri)


def stat(uri: str) -> File:
    return _store(uri).stat(uri)


def open_file(uri: str) -> BinaryIO:
    return _store(uri).open(uri)


def read(uri: str) -> bytes:
    return _store(uri).read(uri)


def read_range(uri: str, start: int, stop: int | None = None) -> bytes:
    return _store(uri).read_range(uri, start, stop)


def write(uri: str, content: bytes | BinaryIO) -> None:
    _store(uri).write(uri, io.BytesIO(content) if isinstance(content, bytes) else content)


def create(uri: str, content: bytes) -> bool:
    return _store(uri).create(uri, content)


def children(uri: str) -> list[str]:
    return _store(uri).children(uri)


def walk(uri: str, skip: str = "") -> Iterator[File]:
    return _store(uri).walk(uri, skip)


def remove(uri: str) -> None:
    """For `ownership` alone, which knows what may go."""
    _store(uri).remove(uri)


def tidy(uri: str) -> None:
    _store(uri).tidy(uri)


def retention(uri: str) -> Retention | None:
    return _store(uri).retention(uri)


def copy(source: str, target: str) -> None:
    with open_file(source) as content:
        write(target, content)


def link(source: str, target: str) -> None:
    """Copy a file that never changes. On one disk, the copy then takes no room."""
    with contextlib.suppress(OSError):
        if is_local(source) and is_local(target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            return os.link(source, target)
    copy(source, target)


def copy_folder(
    source: str,
    target: str,
    wanted: Callable[[str], bool] = bool,
    copy: Callable[[str, str], None] = copy,
) -> None:
    """Copy the files whose relative paths are `wanted`."""
    paths = [file.path for file in walk(source) if wanted(file.path)]
    if climbing := [path for path in paths if ".." in path.split("/")]:
        raise InputError(f"{join(source, climbing[0])} has '..' in its name. Rename or remove it.")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda path: copy(join(source, path), join(target, path)), paths))


@contextlib.contextmanager
def local_copy(uri: str) -> Iterator[str]:
    """Give a local path to a file, for libraries that can read nothing else."""
    if is_local(uri):
        yield uri
        return
    with tempfile.NamedTemporaryFile() as local, open_file(uri) as content:
        shutil.copyfileobj(content, local)
        local.flush()
        yield local.name

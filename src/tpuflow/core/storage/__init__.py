"""Files by URI, the same on every kind of storage."""

import contextlib
import functools
import io
import pkgutil
import shutil
import tempfile
from collections.abc import Iterator
from typing import BinaryIO

from tpuflow.core.errors import InputError
from tpuflow.core.storage.base import File, Store

STORES = {
    "": "tpuflow.core.storage.folder:Folder",
}


def scheme(uri: str) -> str:
    return uri.partition("://")[0] if "://" in uri else ""


def is_local(uri: str) -> bool:
    return not scheme(uri)


def join(uri: str, *parts: str) -> str:
    return "/".join([uri.rstrip("/"), *parts])


def check_scheme(key: str, uri: str) -> None:
    if scheme(uri) not in STORES:
        known = " or ".join(f"{name}://" if name else "a folder" for name in STORES)
        raise InputError(f"{key}: cannot use {scheme(uri)}:// locations. Use {known}.")


@functools.cache
def _store_for(name: str) -> Store:
    check_scheme("storage", f"{name}://")
    return pkgutil.resolve_name(STORES[name])()


def _store(uri: str) -> Store:
    return _store_for(scheme(uri))


def exists(uri: str) -> bool:
    return _store(uri).exists(uri)


def is_file(uri: str) -> bool:
    return _store(uri).is_file(uri)


def open_file(uri: str) -> BinaryIO:
    return _store(uri).open(uri)


def read(uri: str) -> bytes:
    return _store(uri).read(uri)


def write(uri: str, content: bytes | BinaryIO) -> None:
    _store(uri).write(uri, io.BytesIO(content) if isinstance(content, bytes) else content)


def create(uri: str, content: bytes) -> bool:
    return _store(uri).create(uri, content)


def children(uri: str) -> list[str]:
    return _store(uri).children(uri)


def walk(uri: str, skip: str = "") -> Iterator[File]:
    return _store(uri).walk(uri, skip)


def remove(uri: str) -> None:
    _store(uri).remove(uri)


def copy(source: str, target: str) -> None:
    with open_file(source) as content:
        write(target, content)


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

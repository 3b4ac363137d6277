"""Storage in this process's memory, for rows that are predicted there. No setting can name it."""

import contextlib
import errno
import io
import posixpath
import secrets
from collections.abc import Iterator
from typing import BinaryIO

from tpuflow.core.storage.base import File

SCHEME = "memory"
_roots: dict[str, dict[str, bytes]] = {}  # the files of each, by URI


@contextlib.contextmanager
def folder() -> Iterator[str]:
    _roots[name := secrets.token_hex(8)] = {}
    try:
        yield f"{SCHEME}://{name}"
    finally:
        del _roots[name]


def holds(uri: str) -> bool:
    return uri.startswith(f"{SCHEME}://") and uri.split("/")[2] in _roots


class Memory:
    def exists(self, uri: str) -> bool:
        return self.is_file(uri) or bool(self.children(uri))

    def is_file(self, uri: str) -> bool:
        return uri in _files(uri)

    def stat(self, uri: str) -> File:
        return File(posixpath.basename(uri), len(self.read(uri)), "")

    def open(self, uri: str) -> BinaryIO:
        return io.BytesIO(self.read(uri))

    def read(self, uri: str) -> bytes:
        if not self.is_file(uri):
            raise FileNotFoundError(errno.ENOENT, "No such file", uri)
        return _files(uri)[uri]

    def read_range(self, uri: str, start: int, stop: int | None) -> bytes:
        return self.read(uri)[start:stop]

    def write(self, uri: str, content: BinaryIO) -> None:
        _files(uri)[uri] = content.read()

    def create(self, uri: str, content: bytes) -> bool:
        return _files(uri).setdefault(uri, content) is content

    def children(self, uri: str) -> list[str]:
        return sorted({file.path.partition("/")[0] for file in self.walk(uri, "")})

    def walk(self, uri: str, skip: str) -> Iterator[File]:
        for name, content in list(_files(uri).items()):
            if name.startswith(f"{uri}/") and not (skip and name.startswith(f"{skip}/")):
                yield File(name.removeprefix(f"{uri}/"), len(content), "")

    def remove(self, uri: str) -> None:
        _files(uri).pop(uri, None)

    def tidy(self, uri: str) -> None:
        pass

    def retention(self, uri: str) -> None:
        return None


def _files(uri: str) -> dict[str, bytes]:
    return _roots[uri.split("/")[2]]

"""Storage on a local or mounted file system."""

import contextlib
import errno
import io
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tpuflow.core.storage.base import File

_DRAFT = ".draft-"


class Folder:
    def exists(self, uri: str) -> bool:
        return os.path.exists(uri)

    def is_file(self, uri: str) -> bool:
        return os.path.isfile(uri)

    def stat(self, uri: str) -> File:
        found = os.stat(uri)
        return File(os.path.basename(uri), found.st_size, "", found.st_mtime_ns)

    def open(self, uri: str) -> BinaryIO:
        return open(uri, "rb")

    def read(self, uri: str) -> bytes:
        try:
            return Path(uri).read_bytes()
        except NotADirectoryError:  # which a bucket cannot tell from a missing file
            raise FileNotFoundError(errno.ENOENT, "No such file", uri) from None

    def read_range(self, uri: str, start: int, stop: int | None) -> bytes:
        with open(uri, "rb") as file:
            span = range(os.fstat(file.fileno()).st_size)[start:stop]
            file.seek(span.start)
            return file.read(len(span))

    def write(self, uri: str, content: BinaryIO) -> None:
        with _draft(uri, content) as draft:
            os.replace(draft, uri)

    def create(self, uri: str, content: bytes) -> bool:
        with _draft(uri, io.BytesIO(content)) as draft:
            try:
                os.link(draft, uri)  # unlike O_EXCL, never shows a half-written file
            except FileExistsError:
                return False
        return True

    def children(self, uri: str) -> list[str]:
        return sorted(os.listdir(uri)) if os.path.isdir(uri) else []

    def walk(self, uri: str, skip: str) -> Iterator[File]:
        return _walk(uri, "", frozenset({os.path.realpath(skip)} if skip else ()))

    def remove(self, uri: str) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(uri)

    def tidy(self, uri: str) -> None:
        for folder, _, names in os.walk(uri, topdown=False):
            for name in filter(re.compile(rf"\{_DRAFT}[0-9a-f]{{16}}").fullmatch, names):
                self.remove(os.path.join(folder, name))
            with contextlib.suppress(OSError):  # it is not empty
                os.rmdir(folder)

    def retention(self, uri: str) -> None:
        return None


def _walk(folder: str, prefix: str, closed: frozenset[str]) -> Iterator[File]:
    # Links are followed, as datasets are often assembled from them, but never back up the tree.
    real = os.path.realpath(folder)
    if real in closed:
        return
    with os.scandir(folder) as found:
        entries = list(found)
    for entry in entries:
        if entry.name.startswith(_DRAFT):  # which its writer may rename at any moment
            continue
        with contextlib.suppress(FileNotFoundError):  # an uploader has renamed it meanwhile
            if entry.is_dir():
                yield from _walk(entry.path, f"{prefix}{entry.name}/", closed | {real})
            elif entry.is_file():
                yield File(prefix + entry.name, entry.stat().st_size, "", entry.stat().st_mtime_ns)
            elif entry.is_symlink():  # a broken link is listed, so that its reader reports it
                yield File(prefix + entry.name, 0, "")


@contextlib.contextmanager
def _draft(uri: str, content: BinaryIO) -> Iterator[Path]:
    draft = Path(uri).with_name(_DRAFT + secrets.token_hex(8))
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as file:
            shutil.copyfileobj(content, file)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    except OSError as error:
        error.filename = error.filename or uri
        raise
    finally:
        draft.unlink(missing_ok=True)

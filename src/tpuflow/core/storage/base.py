"""What a kind of storage must offer. There is no append or rename, because buckets lack them."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, Protocol


class File(NamedTuple):
    path: str  # relative to the folder that was listed, with forward slashes
    size: int
    version: str  # changes with the content; empty where only reading the file can tell
    modified: int = 0  # in nanoseconds, where there is no version


class Retention(NamedTuple):
    """How a bucket keeps what has been deleted, and how to stop that."""

    policy: str
    fix: str


class Store(Protocol):
    def exists(self, uri: str) -> bool: ...

    def is_file(self, uri: str) -> bool: ...

    def stat(self, uri: str) -> File:
        """Describe one file, with its name as the path. Raises FileNotFoundError."""

    def open(self, uri: str) -> BinaryIO:
        """Open for reading, with seeks. Raises FileNotFoundError."""

    def read(self, uri: str) -> bytes: ...

    def read_range(self, uri: str, start: int, stop: int | None) -> bytes:
        """Read a slice in one request. With no `stop`, a negative `start` counts from the end."""

    def write(self, uri: str, content: BinaryIO) -> None:
        """Store a file so that readers see all of it or none."""

    def create(self, uri: str, content: bytes) -> bool:
        """Store a file unless it exists. Of several racing callers, one gets True."""

    def children(self, uri: str) -> list[str]:
        """Return the names directly under a folder; none where it is missing."""

    def walk(self, uri: str, skip: str) -> Iterator[File]:
        """Yield every file under a folder, apart from those under the folder `skip`."""

    def remove(self, uri: str) -> None:
        """Remove one file, if it is there."""

    def tidy(self, uri: str) -> None:
        """Remove the empty folders at and under a path, and the store's own unfinished writes."""

    def retention(self, uri: str) -> Retention | None: ...

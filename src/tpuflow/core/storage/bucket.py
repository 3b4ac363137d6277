"""Storage in a bucket, through an fsspec file system, which retries passing faults itself."""

import contextlib
import errno
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from tpuflow.core.errors import TpuflowError
from tpuflow.core.storage.base import File

CHUNK_BYTES = 64 * 2**20
READ_AHEAD_BYTES = 2**20


class Bucket:
    VERSION_FIELD: str  # of an object's listing: it changes with the content

    def __init__(self, files: Any) -> None:
        self._files = files

    def exists(self, uri: str) -> bool:
        with _as_os_error(uri):
            return self._files.exists(uri)

    def is_file(self, uri: str) -> bool:
        with _as_os_error(uri), contextlib.suppress(FileNotFoundError):
            return self._files.info(uri)["type"] == "file"
        return False

    def stat(self, uri: str) -> File:
        with _as_os_error(uri):
            info = self._files.info(uri)
        return File(uri.rpartition("/")[2], int(info["size"]), self._version(info))

    def open(self, uri: str) -> BinaryIO:
        with _as_os_error(uri):
            file = self._files.open(uri, "rb", block_size=READ_AHEAD_BYTES, cache_type="readahead")
        # Or a later read that times out would be taken for damage to the file.
        file.read = _as_os_error(uri)(file.read)
        return file

    def read(self, uri: str) -> bytes:
        with _as_os_error(uri):
            return self._files.cat_file(uri)

    def read_range(self, uri: str, start: int, stop: int | None) -> bytes:
        with _as_os_error(uri):
            content = self._files.cat_file(uri, start=start, end=stop)
        return content[start:] if start < 0 else content  # a server may answer that with all of it

    def write(self, uri: str, content: BinaryIO) -> None:
        with _as_os_error(uri):
            first = content.read(CHUNK_BYTES)
            if len(first) < CHUNK_BYTES:
                self._files.pipe_file(uri, first)
                return
            # Through a file, because closing a stream would store even half of the content.
            with tempfile.NamedTemporaryFile() as whole:
                whole.write(first)
                shutil.copyfileobj(content, whole, CHUNK_BYTES)
                whole.flush()
                self._files.put_file(whole.name, uri)

    def create(self, uri: str, content: bytes) -> bool:
        with _as_os_error(uri):
            try:
                self._files.pipe_file(uri, content, mode="create")
            except Exception:  # each client has its own error for a failed precondition
                if not self.is_file(uri):
                    raise
                return self.read(uri) == content  # a retry may have met its own first try
        return True

    def children(self, uri: str) -> list[str]:
        with _as_os_error(uri), contextlib.suppress(FileNotFoundError):
            prefix = _key(uri) + "/"
            inside = (name for name in self._files.ls(uri, detail=False) if name.startswith(prefix))
            return sorted({name.removeprefix(prefix).rstrip("/") for name in inside} - {""})
        return []

    def walk(self, uri: str, skip: str) -> Iterator[File]:
        prefix, skipped = _key(uri) + "/", _key(skip) + "/"
        with _as_os_error(uri):
            found = self._files.find(uri, detail=True)
        for name, info in found.items():
            is_folder = name.endswith("/") or info["type"] != "file"
            left_out = name.startswith(skipped) and skipped.startswith(prefix)
            if name.startswith(prefix) and not is_folder and not left_out:
                yield File(name.removeprefix(prefix), int(info["size"]), self._version(info))

    def remove(self, uri: str) -> None:
        with _as_os_error(uri), contextlib.suppress(FileNotFoundError):
            self._files.rm_file(uri)  # for `rm` takes `[` and `*` in a name as patterns

    def tidy(self, uri: str) -> None:
        # SeaweedFS goes on listing a folder that has been emptied, until that is deleted too.
        if not any(self.walk(uri, "")) and not self.is_file(uri):
            for name in self.children(uri):
                self.tidy(f"{uri}/{name}")
            bucket, _, key = _key(uri).partition("/")
            with _as_os_error(uri):
                self._forget_folder(bucket, key)

    def _forget_folder(self, bucket: str, key: str) -> None:
        pass

    def _version(self, info: dict[str, Any]) -> str:
        return str(info.get(self.VERSION_FIELD) or "")


def _key(uri: str) -> str:
    return uri.partition("://")[2].rstrip("/")


@contextlib.contextmanager
def _as_os_error(uri: str) -> Iterator[None]:
    """The clients raise many kinds, for missing credentials among others. Callers know one."""
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such object or bucket", uri) from None
    except Exception as error:
        is_own = isinstance(error, OSError) and (
            error.filename == uri or error.errno == errno.ENOSPC
        )
        if is_own or isinstance(error, TpuflowError | MemoryError):
            raise
        raise OSError(errno.EIO, str(error) or type(error).__name__, uri) from error

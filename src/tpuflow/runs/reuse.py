"""Names what is reused by all that made it, and checks it before it is used again."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, TypeVar

from tpuflow.core import storage
from tpuflow.core.manifests import DamagedManifest, Manifest, Record, fingerprint, resolved
from tpuflow.runs.fingerprints import reader_fingerprint

Derived = TypeVar("Derived", bound=Manifest)


def key(code: str, *parts: Any) -> str:
    """Unlike in a `fingerprint`, defaults count, for a later version may have others."""
    return fingerprint(code, resolved(parts))


def data_key(*parts: Any) -> str:
    """For what follows from the data, whatever the models' code."""
    return key(reader_fingerprint(), *parts)


def find(kind: type[Derived], uri: str) -> Derived | None:
    """Read a record that can be made again. A damaged one is as good as none."""
    try:
        return kind.find(uri)
    except DamagedManifest:
        return None


class Stamp(Record):
    """What a file held when tpuflow wrote it."""

    sha256: str
    version: str = ""  # the bucket's own checksum, which spares reading the file

    @classmethod
    def to_write(cls, content: BinaryIO) -> "Stamp":
        content.seek(0)
        digest = _sha256(content)
        content.seek(0)
        return cls(sha256=digest)

    @classmethod
    def written(cls, uri: str, content: BinaryIO) -> "Stamp":
        """Store a file, and return its stamp."""
        digest = cls.to_write(content).sha256
        storage.write(uri, content)
        return cls(sha256=digest, version=storage.stat(uri).version)

    @classmethod
    def of(cls, uri: str) -> "Stamp":
        with storage.open_file(uri) as content:
            return cls(sha256=_sha256(content), version=storage.stat(uri).version)

    def holds_for(self, uri: str) -> bool:
        try:
            if self.version and storage.stat(uri).version == self.version:
                return True
            with storage.open_file(uri) as content:
                return _sha256(content) == self.sha256
        except FileNotFoundError:
            return False


def changed(stamps: Mapping[str, Stamp | None]) -> list[str]:
    """Return the URIs that are not as they were written. One with no stamp need only exist."""

    def holds(uri: str) -> bool:
        return stamp.holds_for(uri) if (stamp := stamps[uri]) else storage.is_file(uri)

    with ThreadPoolExecutor(16) as pool:
        return [uri for uri, ok in zip(stamps, pool.map(holds, stamps), strict=True) if not ok]


def _sha256(content: Any) -> str:
    return hashlib.file_digest(content, "sha256").hexdigest()

"""The list of a checkpoint's files, which names the one that is missing, cut short or changed.

Large files have only their size here. Their values have checksums, which take no second reading.
"""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from tpuflow.core import storage
from tpuflow.core.storage.base import File

MAX_HASHED_BYTES = 2**20


def describe_files(uri: str) -> dict[str, str]:
    def describe(file: File) -> str:
        if file.size > MAX_HASHED_BYTES:
            return str(file.size)
        content = storage.read(storage.join(uri, file.path))
        return f"{file.size} {hashlib.sha256(content).hexdigest()[:32]}"

    files = sorted(storage.walk(uri)) if storage.children(uri) else []
    with ThreadPoolExecutor(16) as pool:
        return dict(zip((file.path for file in files), pool.map(describe, files), strict=True))


def file_damage(uri: str, expected: Mapping[str, str]) -> str:
    found = describe_files(uri)
    for path, description in expected.items():
        if found.get(path) != description:
            how = "has changed" if path in found else "is missing"
            return f"The arrays in {uri} are damaged: the file {path} {how}."
    return ""

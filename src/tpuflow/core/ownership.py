"""Decides what tpuflow may delete or overwrite: only what it provably wrote.

A folder is tpuflow's if it holds one of tpuflow's records. Within it, a file is tpuflow's if it has
a name that tpuflow gives there. Nothing else in the package calls `storage.remove`.
"""

import contextlib
import re
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.storage.base import File

DIGEST = "[0-9a-f]{32}"
_HEADER = re.compile(rb'\s*\{\s*"format": ?"tpuflow\.')
_DRAFT = r"(.*/)?\.draft-[0-9a-f]{16}"
_ORBAX = (
    rf"arrays[^/]*/(.*/)?(_[A-Z_]+|_sharding|manifest\.ocdbt|{DIGEST}|process_\d+"
    r"|orbax\.checkpoint|commit_success\.txt)(\.__lock)?"
)
_PREDICTIONS = r"_(plan|manifest)\.json|_receipts/\d+|part-\d+\.(parquet|jsonl)"
_TOKENIZER = r"(tokenizer|tokenizer_config|generation_config)\.json"
_HUB = (
    r"(\w+_|1_Pooling/)?config\.json|modules\.json"
    r"|(adapter_)?model[\d\w-]*\.safetensors(\.index\.json)?"
)
_MODEL = (
    rf"(model|evaluation|candidate)\.json|{_ORBAX}|tokenizer/{_TOKENIZER}|lookups/[\w-]+\.parquet"
)
_MODEL += r"|lookups/manifest\.json|seen\.parquet|README\.md"
_MODEL += rf"|huggingface/({_TOKENIZER}|{_HUB}|README\.md)"
_JOB = (
    r"(job|pulse)\.json|heartbeat|done/[0-9a-f]+|settled/[0-9a-f-]+\.json|failures/\d+-\d+\.json"
    r"|log/\d+-[\w.-]+|attempt/(stopped|restarted|(hosts|finished)/\d+)"
)
_LISTING = rf"(seen-)?{DIGEST}\.parquet|(parts|survey|groups|fetched)-{DIGEST}\.json"
_RUN = (
    r"(run|settings|activity|plan|trained|summary)\.json|report\.html|plan\.md"
    r"|(metrics|validation)\.jsonl"
    rf"|begun-as|\.lock|(leases|paces)/\d+|(datasets|warnings/[0-9a-f]+)/{DIGEST}|trials/\d+\.json"
    r"|failures/[0-9a-f]+\.json|logs/[0-9a-f]+\.(txt|json)"
    rf"|snapshots/[0-9a-f]+/({_LISTING})|jobs/\w+/({_JOB})"
    rf"|checkpoints/\d+/(manifest\.json|damaged|{_ORBAX})"
    r"|tensorboard/(events\.out\.tfevents\.[\w.-]+|plugins/profile/[\d_]+/.*\.(pb|json\.gz))"
    # A rehearsal keeps these to itself.
    rf"|predictions[^/]*/({_PREDICTIONS})|models/[^/]+/({_MODEL})|results/\w+/{DIGEST}\.json"
)


class Kind(NamedTuple):
    records: tuple[str, ...]  # any of which shows the folder to be tpuflow's
    names: str  # a pattern for the paths that tpuflow writes in it


RUN = Kind(("activity.json", "run.json"), _RUN)
PREDICTIONS = Kind(("_plan.json", "_manifest.json"), _PREDICTIONS)
MODEL = Kind(("model.json",), _MODEL)
_SAVED_MODEL = r"(saved_model|fingerprint)\.pb|variables/variables\.(index|data-\d+-of-\d+)"
EXPORT = Kind((), f"{_MODEL}|{_TOKENIZER}|{_HUB}|{_SAVED_MODEL}")
BASE = Kind(("manifest.json",), rf"manifest\.json|{_ORBAX}")
DATASET = Kind(("manifest.json",), r"manifest\.json|rejected\.jsonl")
SHARDS = Kind(("manifest.json",), rf"{DATASET.names}|(train|validation|test|all|keys)\.parquet")
INPUT = Kind(("manifest.json",), r"manifest\.json|files/.+")
LISTINGS = Kind((), _LISTING)


def is_record(uri: str) -> bool:
    try:
        return storage.is_file(uri) and bool(_HEADER.match(storage.read(uri)))
    except FileNotFoundError:
        return False


@dataclass(frozen=True)
class Owned:
    """A folder that may be tpuflow's. `is_proven` is for one whose origin the caller knows."""

    kind: Kind
    uri: str
    is_proven: bool = False

    def is_ours(self) -> bool:
        records = (storage.join(self.uri, name) for name in self.kind.records)
        return self.is_proven or any(map(is_record, records))

    def check_free(self, key: str, fix: str) -> None:
        """Refuse to write into a folder that somebody else has made."""
        # A run takes its lock before it writes its first record.
        names = [n for n in storage.children(self.uri) if n[0] != "." and n != "leases"]
        if (names and not self.is_ours()) or storage.is_file(self.uri):
            raise InputError(f"{key}: {self.uri} exists, and tpuflow did not make it. {fix}")

    def files(self, folder: str = "") -> list[File]:
        """Those of tpuflow's under one of its folders, with their paths from the top."""
        try:
            found = list(storage.walk(self._at(folder)))
        except (FileNotFoundError, NotADirectoryError):
            return []
        inside = (file._replace(path=f"{folder}/{file.path}".lstrip("/")) for file in found)
        return [file for file in inside if self._is_name(file.path)]

    def remove(self, *paths: str) -> None:
        """Remove tpuflow's files at these paths or under them, or with none, all of them."""
        if not self.is_ours():
            return
        folders = [path for path in paths or ("",) if not self._is_name(path)]
        names = [path for path in paths if self._is_name(path)]
        names += [file.path for folder in folders for file in self.files(folder)]
        # So that the next attempt still knows a folder that is half removed.
        last = [name for name in self.kind.records if name in names]
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(storage.remove, (self._at(n) for n in names if n not in last)))
        for name in last:
            storage.remove(self._at(name))
        for folder in folders:
            storage.tidy(self._at(folder))

    def _is_name(self, path: str) -> bool:
        return bool(re.fullmatch(f"{self.kind.names}|{_DRAFT}", path))

    def _at(self, path: str) -> str:
        return storage.join(self.uri, path) if path else self.uri


@contextlib.contextmanager
def passing_file(folder: str, name: str) -> Iterator[str]:
    """Give the URI of a file that nobody else can have, since `{}` in its name becomes random."""
    uri = storage.join(folder, name.format(secrets.token_hex(8)))
    try:
        yield uri
    finally:
        storage.remove(uri)

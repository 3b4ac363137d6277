"""Groups files into parts. A group stays as it is when the source grows, and so do its shards."""

import collections
import hashlib
from collections.abc import Callable, Sequence

from tpuflow.core.manifests import Manifest, fingerprint
from tpuflow.data.memo import remembered
from tpuflow.data.sources.contract import Request
from tpuflow.runs import reuse
from tpuflow.runs.listing import Listed

_KEY_LENGTH = 16


class Groups(Manifest):
    FORMAT = "groups"

    groups: tuple[str, ...]  # each is the keys of its files, end to end


def grouped(
    request: Request, split: str, files: Sequence[Listed], share: Callable[[Listed], float]
) -> list[list[Listed]]:
    """`share` says how much of a group a file fills. New groups follow the order of `files`."""
    by_key = {_key(file): file for file in files}
    latest = request.layout.finding(f"latest-{fingerprint(request.location, split)}")

    def regroup() -> Groups:
        earlier = (reuse.find(Groups, latest) or Groups(groups=())).groups
        kept = [group for group in earlier if all(key in by_key for key in _keys(group))]
        placed = {key for group in kept for key in _keys(group)}
        fresh, filled = collections.defaultdict[int, list[str]](list), 0.0
        for key, file in by_key.items():
            if key not in placed:
                fresh[int(filled)].append(key)
                filled += share(file)
        return Groups(groups=(*kept, *map("".join, fresh.values())))

    about = hashlib.sha256("".join(by_key).encode()).hexdigest()
    found = remembered(request.layout, Groups, about, regroup)
    if reuse.find(Groups, latest) != found:
        found.write(latest)
    return [[by_key[key] for key in _keys(group)] for group in found.groups]


def _key(file: Listed) -> str:
    named = f"{file.digest} {file.path}".encode(errors="surrogateescape")
    return hashlib.sha256(named).hexdigest()[:_KEY_LENGTH]


def _keys(group: str) -> list[str]:
    return [group[start : start + _KEY_LENGTH] for start in range(0, len(group), _KEY_LENGTH)]

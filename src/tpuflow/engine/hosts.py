"""The little that the hosts of a job must agree on."""

import io
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_leader() -> bool:
    return jax.process_index() == 0


def barrier(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def from_leader(value: int) -> int:
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.broadcast_one_to_all(np.int32(value)))


def on_leader(name: str, action: Callable[[], object]) -> None:
    """Change storage on one host, once no other is still reading it, and have all wait for that."""
    barrier(f"before {name}")
    if is_leader():
        action()
    barrier(f"after {name}")


def largest(counts: np.ndarray) -> np.ndarray:
    """Of each count, the largest on any host."""
    if jax.process_count() == 1:
        return counts
    return np.asarray(multihost_utils.process_allgather(counts.astype(np.int32))).max(0)


def gathered(content: bytes) -> list[bytes]:
    """What each host has given, in their order."""
    if jax.process_count() == 1:
        return [content]
    sizes = np.asarray(multihost_utils.process_allgather(np.int32(len(content))))
    padded = np.frombuffer(content.ljust(1 << int(sizes.max()).bit_length(), b"\0"), np.uint8)
    each = np.asarray(multihost_utils.process_allgather(padded))
    return [row[:size].tobytes() for row, size in zip(each, sizes, strict=True)]


def joined(rows: dict[str, Any]) -> dict[str, Any]:
    """The arrays of all hosts, end to end."""
    leaves, structure = jax.tree.flatten(rows)
    if jax.process_count() == 1 or not leaves:
        return rows
    np.savez(content := io.BytesIO(), *leaves)
    each = (np.load(io.BytesIO(found)).values() for found in gathered(content.getvalue()))
    return jax.tree.unflatten(structure, map(np.concatenate, zip(*each, strict=True)))

"""The little that the hosts of a job must agree on."""

from collections.abc import Callable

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

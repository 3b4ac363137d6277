"""Stores sharded arrays with Orbax, and checks them, which Orbax does not."""

import hashlib
import re
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from orbax.checkpoint import v1 as ocp

from tpuflow.components.launch.losses import is_loss
from tpuflow.core import storage
from tpuflow.core.errors import TpuflowError, causes

Groups = dict[str, dict[str, Any]]  # arrays by name, in groups that can be loaded apart


class DamagedArrays(TpuflowError):
    pass


class UnreadableArrays(DamagedArrays):
    """Unlike a wrong checksum, which every host sees, this may strike one host alone."""


def save_in_background(uri: str, groups: Groups) -> Callable[[], None]:
    """Return once the arrays are off the devices, with a function that waits for the rest."""
    if storage.orbax_can_use(uri):
        # Overwriting, because a bucket with real folders keeps those of a removed checkpoint.
        return ocp.save_checkpointables_async(uri, groups, overwrite=True).result
    stage = tempfile.TemporaryDirectory()
    writing = ocp.save_checkpointables_async(f"{stage.name}/arrays", groups)

    def upload() -> None:
        with stage:
            writing.result()
            storage.copy_folder(f"{stage.name}/arrays", uri)

    return upload


def load(uri: str, shapes: Groups, expected: Mapping[str, Mapping[str, int]]) -> Groups:
    """Read each device's share straight onto it, whatever mesh wrote the arrays."""
    with tempfile.TemporaryDirectory() as stage:
        folder = uri if storage.orbax_can_use(uri) else stage
        if folder == stage:
            storage.copy_folder(uri, stage, lambda p: "/" not in p or p.split("/")[0] in shapes)
        try:
            groups = dict(ocp.load_checkpointables(folder, shapes))
        except Exception as error:  # Orbax and TensorStore raise many kinds
            root = list(causes(error))[-1]
            if is_loss(error) or re.search(
                "RESOURCE_EXHAUSTED|PERMISSION_DENIED|Permission denied", str(root)
            ):
                raise  # which says nothing against the arrays
            raise UnreadableArrays(f"The arrays in {uri} cannot be read: {root!s:.300}") from None
    for group, found in checksums(groups).items():
        if wrong := [name for name in found if found[name] != expected[group].get(name)]:
            raise DamagedArrays(f"The arrays in {uri} are damaged: {wrong[0]} has changed.")
    return groups


def checksums(groups: Groups) -> dict[str, dict[str, int]]:
    """Return a checksum for each array, taken on the devices and the same on any mesh."""
    return jax.tree.map(int, jax.device_get(_checksums(groups)))


@jax.jit
def _checksums(groups: Groups) -> Groups:
    return jax.tree.map(_checksum, groups)


def _checksum(array: jax.Array) -> jax.Array:
    if array.dtype != bool:
        array = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}"))
    position = jnp.zeros(array.shape, jnp.uint32)
    for axis, size in enumerate(array.shape):
        position = position * size + jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    # Each stage is one-to-one, so any change to a single element changes the sum.
    mixed = (array.astype(jnp.uint32) ^ position * np.uint32(0x9E3779B1)) * np.uint32(0x85EBCA6B)
    return (mixed ^ mixed >> 15).sum(dtype=jnp.uint32)


def sha256(arrays: Mapping[str, jax.Array]) -> str:
    """Hash the arrays' values, holding one at a time on the host."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        if array.is_fully_addressable:
            # Through a second handle, because JAX keeps a host copy for as long as the handle.
            values = np.asarray(jax.device_put(array, array.sharding, may_alias=False))
        else:
            values = multihost_utils.process_allgather(array, tiled=True)
        digest.update(f"{name} {array.dtype} {array.shape}\n".encode() + values.tobytes())
    return digest.hexdigest()

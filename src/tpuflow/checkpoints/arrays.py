"""Stores sharded arrays with Orbax, and checks them on the devices."""

import fnmatch
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils.epath.gpath import PosixGPath
from orbax.checkpoint import v1 as ocp

from tpuflow.checkpoints import checksums as mixing
from tpuflow.checkpoints import damage
from tpuflow.core import storage
from tpuflow.engine import compilations
from tpuflow.parallel.sharding import shard_bytes

Groups = dict[str, dict[str, Any]]  # arrays by name, in groups that can be loaded apart
CHUNK_BYTES = 8 * 2**20  # so that another mesh, or an export, reads little more than it needs
# Orbax's buffers. A CPU's devices lie in host memory, so there they come on top of the state.
BUFFER_BYTES = {"cpu": 32 * 2**20, "gpu": 8 * 2**30, "tpu": 8 * 2**30}


class _LiteralPath(PosixGPath):
    """Orbax takes a folder's path for a glob. Under `data [old]/` it would write no index."""

    def glob(self, pattern: str) -> Iterator[Any]:
        return (path for path in self.iterdir() if fnmatch.fnmatchcase(path.name, pattern))


def save_in_background(uri: str, groups: Groups) -> Callable[[], None]:
    """Return once the arrays are off the devices, with a function that waits for the rest."""
    stage = None if storage.orbax_can_use(uri) else tempfile.TemporaryDirectory()
    folder = f"{stage.name}/arrays" if stage else uri
    path = _LiteralPath(folder) if storage.has_wildcard(folder) else folder
    with _options(groups):
        # Overwriting, because a bucket with real folders keeps those of a removed checkpoint.
        writing = [ocp.save_checkpointables_async(path, groups, overwrite=True)]

    def finish() -> None:
        try:
            writing.pop().result()  # and let go of it, for it holds the arrays' host copies
            if stage:
                storage.copy_folder(folder, uri)
        finally:
            if stage:
                stage.cleanup()

    return finish


def load(uri: str, shapes: Groups, expected: Mapping[str, Mapping[str, int]]) -> Groups:
    """Read each device's share straight onto it, whatever mesh wrote the arrays."""
    [groups] = load_in_turn(uri, [shapes], expected)
    return groups


def load_in_turn(
    uri: str,
    lots: Sequence[Groups],
    expected: Mapping[str, Mapping[str, int]],
    is_partial: bool = False,
) -> Iterator[Groups]:
    """Unless it `is_partial`, the lots together must hold every array of their groups."""
    names = {group: {name for lot in lots for name in lot.get(group, ())} for group in lots[0]}
    with tempfile.TemporaryDirectory() as stage:
        folder = uri if storage.orbax_can_use(uri) else stage
        if folder == stage:
            storage.copy_folder(uri, stage, lambda p: "/" not in p or p.split("/")[0] in names)
        for shapes in lots:
            context = _options(shapes)
            # Where some would be left over, Orbax is to say so.
            is_all = all(names[it] >= {*expected.get(it, ())} for it in names)
            context.pytree.loading.partial_load = is_partial or (is_all and len(lots) > 1)
            with damage.reading(uri), context:
                groups = dict(ocp.load_checkpointables(folder, shapes))
            for group, found in checksums(groups).items():
                if wrong := [name for name in found if found[name] != expected[group].get(name)]:
                    raise damage.changed(uri, wrong[0])
            yield groups


def _options(groups: Groups) -> ocp.Context:
    largest = max(map(shard_bytes, jax.tree.leaves(groups)))  # Orbax refuses a lower limit
    limit = max(BUFFER_BYTES[jax.default_backend()], largest + 2 * CHUNK_BYTES)
    context = ocp.Context()
    context.asynchronous.timeout_secs = 7 * 24 * 3600  # launch.stall_minutes is the real limit
    context.array.saving.scoped_storage_options_creator = _chunks
    # Else replicas share the writing of every small array, with a program compiled for each piece.
    context.array.saving.min_slice_bytes_for_replica_parallel = CHUNK_BYTES
    context.memory.write_concurrent_bytes = context.memory.read_concurrent_bytes = limit
    return context


def _chunks(_: Any, array: jax.Array) -> Any:
    options = ocp.options.ArrayOptions.Saving.StorageOptions
    by_layer = array.ndim > 2 and array.nbytes > CHUNK_BYTES
    return options(chunk_byte_size=CHUNK_BYTES, shard_axes=(0,) if by_layer else ())


def checksums(groups: Groups) -> dict[str, dict[str, int]]:
    return compile_checksums(groups)(groups)


def compile_checksums(like: Groups) -> Callable[[Groups], dict[str, dict[str, int]]]:
    """Return `checksums` for such arrays, with nothing left to compile."""
    with compilations.storing():
        compiled = _checksums.lower(like).compile()
    return lambda groups: jax.tree.map(int, jax.device_get(compiled(groups)))


@jax.jit
def _checksums(groups: Groups) -> Groups:
    return jax.tree.map(_checksum, groups)


def _checksum(array: jax.Array) -> jax.Array:
    if array.dtype != bool:
        array = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}"))
    position = jnp.zeros(array.shape, jnp.uint32)
    for axis, size in enumerate(array.shape):
        position = position * size + jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    mixed, zero = mixing.mix(array.astype(jnp.uint32), position), np.uint32(0)
    # As two sums, because for one the CPU's compiler would first write out all that is summed.
    halves = mixed & np.uint32(0xFFFF), mixed & np.uint32(0xFFFF0000)
    low, high = jax.lax.reduce(
        halves, (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), range(array.ndim)
    )
    return low + high

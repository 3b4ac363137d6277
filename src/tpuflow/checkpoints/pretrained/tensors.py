"""Puts safetensors on the mesh, each host reading only its share."""

import functools
from collections.abc import Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuflow.checkpoints import safetensors
from tpuflow.checkpoints.pretrained import staging
from tpuflow.checkpoints.safetensors import Tensor
from tpuflow.core import progress
from tpuflow.engine.network import Network, Weights
from tpuflow.models.hub_mapping import KERNEL_AXES

READERS = 8


def from_safetensors(
    folder: str,
    network: Network,
    with_head: bool = True,
    adapter: str = "",
    wanted: Container[str] | None = None,
    to_predict: bool = False,
) -> Weights:
    """`adapter` is the folder of one of PEFT's."""
    listed = staging.listed_tensors(network.spec, folder, adapter)
    sources = staging.tensors_of(network.spec, listed, with_head, bool(adapter))
    sources = {name: it for name, it in sources.items() if wanted is None or name in wanted}
    meter, weights = progress.Progress("importing weights", len(sources)), Weights()
    for name in sorted(sources, key=lambda name: -network.shapes[name].size):  # while there is room
        layers, like = list(sources[name].values()), network.unquantized(name)
        if like.dtype != network.shapes[name].dtype or (to_predict and name in network.quantized):
            like = like.update(dtype=safetensors.DTYPES[layers[0].dtype])  # with no wide copy
        elif to_predict and name in network.narrowed:
            like = like.update(dtype=network.dtype)
        array = _gather(layers, name.endswith(".kernel"), like, network.mesh)
        if to_predict and name in network.narrowed | network.quantized:
            weights[name] = jax.block_until_ready(network.to_predict(name, array))
        else:
            weights |= network.held(name, array)
        del array
        meter.advance()
    return weights


def _gather(
    layers: Sequence[Tensor], is_kernel: bool, like: jax.ShapeDtypeStruct, mesh: Mesh
) -> jax.Array:
    """Read by rows, which lie together in the file, and let the devices exchange them."""
    rows, *rest = layers[0].shape
    share = -(-rows // mesh.size)
    stored = {safetensors.DTYPES[layer.dtype] for layer in layers}
    dtype = stored.pop() if len(stored) == 1 else like.dtype
    dtype = min(dtype, like.dtype, key=lambda it: np.dtype(it).itemsize)

    def read(index: tuple[slice, ...] | None) -> np.ndarray:
        first = min(rows, (index and index[1].start) or 0)
        stop, block = min(rows, first + share), np.zeros((len(layers), share, *rest), dtype)

        def fill(layer: int) -> None:
            block[layer, : stop - first] = layers[layer].read(first, stop)

        with ThreadPoolExecutor(READERS) as pool:
            list(pool.map(fill, range(len(layers))))
        return block

    by_rows = NamedSharding(mesh, PartitionSpec(None, mesh.axis_names))
    array = jax.make_array_from_callback((len(layers), share * mesh.size, *rest), by_rows, read)
    return _settling(rows, is_kernel, like)(array).block_until_ready()


@functools.lru_cache(64)  # so that alike layers share one program
def _settling(rows: int, is_kernel: bool, like: jax.ShapeDtypeStruct) -> Any:
    def settle(array: jax.Array) -> jax.Array:
        values = array[:, :rows]
        values = values[0].transpose(KERNEL_AXES[array.ndim - 1]) if is_kernel else values
        return values.reshape(like.shape).astype(like.dtype)

    return jax.jit(settle, out_shardings=like.sharding)

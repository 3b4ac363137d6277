"""Puts a stored model on the mesh, each weight straight into the form that it predicts in."""

from collections.abc import Iterator, Mapping

import jax
import pyarrow as pa
from jax.sharding import Mesh

from tpuflow.checkpoints import migration
from tpuflow.checkpoints.damage import DamagedArrays
from tpuflow.checkpoints.pretrained.tensors import from_safetensors
from tpuflow.checkpoints.probing import check_same_model, has_other_code
from tpuflow.core import parquet_file, storage
from tpuflow.core.errors import TpuflowError
from tpuflow.engine.network import Network, Weights
from tpuflow.parallel.sharding import shard_bytes
from tpuflow.runs.registry import Model

LOT_BYTES = 2**30  # of stored weights, that a device holds at once unless one alone is larger


def load_model(
    model: Model, mesh: Mesh, dtype: str, quantize: str = "none", wanted: set[str] | None = None
) -> tuple[Network, Weights]:
    """With `wanted`, the other weights may be left unread."""
    network = Network(model.spec, mesh, dtype, quantize=quantize)
    open_lookups(network, model.lookups)
    if model.is_safetensors:
        weights = from_safetensors(model.arrays, network, adapter=model.adapter, to_predict=True)
    else:
        wanted = None if has_other_code(model.spec) else wanted  # whose probe needs them all
        own = network.shapes.keys() - model.base
        weights = _stored(network, model.arrays, model.checksums, own, wanted)
        try:
            weights |= _stored(network, model.base_arrays, model.base, {*model.base}, wanted)
        except DamagedArrays as error:  # for which no checkpoint may be set aside
            raise TpuflowError(str(error)) from None
    check_same_model(model, weights, mesh)
    return network, weights


def lots(sizes: Mapping[str, float]) -> Iterator[list[str]]:
    """The largest come first, while there is most room for them."""
    lot: list[str] = []
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        if lot and sum(sizes[it] for it in (*lot, name)) > LOT_BYTES:
            yield lot
            lot = []
        lot.append(name)
    yield lot


def _stored(
    network: Network,
    uri: str,
    checksums: Mapping[str, int],
    held: set[str],
    wanted: set[str] | None,
) -> Weights:
    names = held if wanted is None else held & wanted
    shapes, weights = {name: network.shapes[name] for name in names}, Weights()
    sizes = {name: shard_bytes(like) for name, like in shapes.items()}
    each = [{"weights": {name: shapes[name] for name in lot}} for lot in lots(sizes)]
    loading = migration.load_in_turn(uri, each, {"weights": checksums}, is_partial=names != held)
    for loaded in loading if names else ():
        for name in list(loaded["weights"]):
            found = network.to_predict(name, loaded["weights"].pop(name))
            weights[name] = jax.block_until_ready(found)
    return weights


def open_lookups(network: Network, folder: str) -> None:
    def read(name: str) -> pa.Table:
        try:
            with storage.open_file(uri := storage.join(folder, name)) as file:
                return parquet_file.opened(file).read(use_threads=False)
        except (OSError, pa.ArrowInvalid) as error:
            raise TpuflowError(f"Cannot read the model's ids in {uri}: {error}") from error

    network.task.open(read)

"""Puts a stored model on the mesh."""

import jax
import pyarrow as pa
from jax.sharding import Mesh

from tpuflow.checkpoints import arrays, migration
from tpuflow.checkpoints.damage import DamagedArrays
from tpuflow.checkpoints.pretrained.tensors import from_safetensors
from tpuflow.checkpoints.probing import check_same_model
from tpuflow.core import parquet_file, storage
from tpuflow.core.errors import TpuflowError
from tpuflow.engine.network import Network, Weights, shardings_of
from tpuflow.parallel import int8
from tpuflow.runs.registry import Model


def load_model(
    model: Model, mesh: Mesh, dtype: str, quantize: str = "none"
) -> tuple[Network, Weights]:
    network = Network(model.spec, mesh, dtype, quantize=quantize)
    open_lookups(network, model.lookups)
    if model.is_safetensors:
        weights = from_safetensors(model.arrays, network, adapter=model.adapter)
    else:
        own = {name: like for name, like in network.shapes.items() if name not in model.base}
        weights = migration.load(model.arrays, {"weights": own}, {"weights": model.checksums})[
            "weights"
        ]
        weights |= _base_of(model, network) if model.base else {}
    check_same_model(model, weights, mesh)
    placed = shardings_of(network.shapes_to_predict())
    for name in sorted(network.quantized):  # in turn, so that each frees its memory
        weights[name] = jax.jit(int8.quantized, out_shardings=placed[name])(weights[name])
    return network, weights


def _base_of(model: Model, network: Network) -> Weights:
    shapes = {"weights": {name: network.shapes[name] for name in model.base}}
    try:
        return arrays.load(model.base_arrays, shapes, {"weights": model.base})["weights"]
    except DamagedArrays as error:  # for which no checkpoint may be set aside
        raise TpuflowError(str(error)) from None


def open_lookups(network: Network, folder: str) -> None:
    def read(name: str) -> pa.Table:
        try:
            with storage.open_file(uri := storage.join(folder, name)) as file:
                return parquet_file.opened(file).read(use_threads=False)
        except (OSError, pa.ArrowInvalid) as error:
            raise TpuflowError(f"Cannot read the model's ids in {uri}: {error}") from error

    network.task.open(read)

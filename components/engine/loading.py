"""Puts a stored model on the mesh."""

import pyarrow as pa
import pyarrow.parquet as pq
from jax.sharding import Mesh

from tpuflow.components.engine import arrays
from tpuflow.components.engine.network import Network, Weights
from tpuflow.components.origin.tensors import from_safetensors
from tpuflow.components.registry import Model
from tpuflow.core import storage
from tpuflow.core.errors import TpuflowError


def load_model(model: Model, mesh: Mesh, dtype: str) -> tuple[Network, Weights]:
    network = Network(model.spec, mesh, dtype)
    open_lookups(network, model.lookups)
    if model.is_safetensors:
        return network, from_safetensors(model.arrays, network)
    groups = arrays.load(model.arrays, {"weights": network.shapes}, {"weights": model.checksums})
    return network, groups["weights"]


def open_lookups(network: Network, folder: str) -> None:
    def read(name: str) -> pa.Table:
        try:
            with storage.open_file(uri := storage.join(folder, name)) as file:
                return pq.ParquetFile(file, page_checksum_verification=True).read()
        except (OSError, pa.ArrowInvalid) as error:
            raise TpuflowError(f"Cannot read the model's ids in {uri}: {error}") from error

    network.task.open(read)

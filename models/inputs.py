"""From prepared rows to a model's inputs. Rows travel compact and become floats on the device."""

import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from tpuflow.core.columns import to_numpy
from tpuflow.core.schema import Preprocessing, input_column
from tpuflow.models.contracts import Arrays


def encode_inputs(rows: pa.Table, preprocessing: Preprocessing) -> Arrays:
    inputs = preprocessing.row.inputs
    return {input_column(name): to_numpy(rows, name, column) for name, column in inputs.items()}


def scale_inputs(batch: Arrays, preprocessing: Preprocessing) -> Arrays:
    """Bring pixels to [-1, 1], and numbers to the train split's mean 0 and deviation 1."""
    scaled = {}
    for name, column in preprocessing.row.inputs.items():
        values = batch[input_column(name)].astype(jnp.float32)
        if column.kind == "image":
            scaled[name] = values / 127.5 - 1
        else:
            scale = preprocessing.scales[name]
            mean = np.array(scale.mean, np.float32).reshape(column.shape)
            deviation = np.array(scale.deviation, np.float32).reshape(column.shape)
            scaled[name] = jnp.where(jnp.isfinite(values), (values - mean) / deviation, 0)
    return scaled

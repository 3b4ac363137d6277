"""From prepared rows to a model's inputs. Rows travel compact and become floats on the device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core import columns
from tpuflow.core.schema import CATEGORIES, IDS, ITEM, NUMBERS, Preprocessing, input_column
from tpuflow.models.contracts import Arrays, Signature

UNSEEN = -1  # a category that training did not meet
MAX_DEVIATIONS = 5


class Inputs:
    def __init__(self, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        every = preprocessing.row.inputs.items()
        self._columns = {name: column for name, column in every if name not in (IDS, ITEM)}
        # That a value is missing may say something, so it is a category too.
        self._vocabularies = [pa.array([None, *v], pa.string()) for v in preprocessing.vocabularies]
        self._edges = np.array(preprocessing.quantiles, np.float32)

    def signature(self, outputs: int) -> Signature:
        plain = sum(column.size for column in self._columns.values() if not column.names)
        features = plain + self._edges.size + len(self._edges)
        return Signature(self._columns, outputs, features, sum(map(len, self._vocabularies)))

    def encode(self, rows: pa.Table) -> Arrays:
        return {
            input_column(name): self._indices(rows)
            if name == CATEGORIES
            else columns.to_numpy(rows, name, column)
            for name, column in self._columns.items()
        }

    def scale(self, batch: Arrays) -> Arrays:
        """Bring pixels to [-1, 1], and numbers to the train split's mean 0 and deviation 1."""
        return {name: self._scale(name, batch[input_column(name)]) for name in self._columns}

    def _indices(self, rows: pa.Table) -> np.ndarray:
        """Number the categories of all columns in one sequence."""
        indices, start = [], 0
        found = zip(columns.categories(rows, CATEGORIES), self._vocabularies, strict=True)
        for values, vocabulary in found:
            places = pc.add(pc.index_in(values, vocabulary), start)
            indices.append(places.fill_null(UNSEEN).to_numpy())
            start += len(vocabulary)
        return np.stack(indices, 1).astype(np.int32)

    def _scale(self, name: str, values: Any) -> jax.Array:
        column = self._columns[name]
        if column.kind not in ("image", "numbers"):
            return values
        values = values.astype(jnp.float32)
        if column.kind == "image":
            return values / 127.5 - 1
        scale, is_known = self._preprocessing.scales[name], jnp.isfinite(values)
        mean = np.array(scale.mean, np.float32).reshape(column.shape)
        deviation = np.array(scale.deviation, np.float32).reshape(column.shape)
        standard = jnp.where(is_known, (values - mean) / deviation, 0)
        if name != NUMBERS:
            return standard
        tamed = MAX_DEVIATIONS * jnp.arcsinh(standard / MAX_DEVIATIONS)
        bins = _filled_bins(jnp.where(is_known, values, mean), self._edges)
        return jnp.concatenate([tamed[..., None], 1.0 * ~is_known[..., None], bins], -1)


def _filled_bins(values: jax.Array, edges: np.ndarray) -> jax.Array:
    """How far each value fills each bin between quantiles (Gorishniy et al., 2022).

    A network can then follow sharp turns in one column, as trees do, however skewed that is.
    """
    widths = np.diff(edges)
    filled = jnp.clip((values[..., None] - edges[:, :-1]) / np.where(widths, widths, 1), 0, 1)
    usual = 1 - (np.arange(widths.shape[1], dtype=np.float32) + 0.5) / widths.shape[1]
    return jnp.where(widths > 0, filled - usual, 0)

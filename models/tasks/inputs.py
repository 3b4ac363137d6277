"""From prepared rows to a model's inputs. Rows travel compact and become floats on the device."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core import columns, custom_processor, user_code
from tpuflow.core.schema import (
    CATEGORIES,
    IDS,
    ITEM,
    MOLECULE,
    NUMBERS,
    TEXT,
    TOKEN_ROWS,
    Preprocessing,
    input_column,
    source_of,
)
from tpuflow.models.contracts import MASK, Arrays, Signature
from tpuflow.models.layers.transformer import positions_in
from tpuflow.models.tasks.augmentation import augmented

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
        self._processor = preprocessing.row.processor

    @property
    def features(self) -> int:
        plain = sum(column.size for column in self._columns.values() if not column.names)
        return plain + self._edges.size + len(self._edges)

    def signature(self, outputs: int) -> Signature:
        found = Signature(self._columns, outputs, self.features, sum(map(len, self._vocabularies)))
        order = list[str]()  # for JAX sorts a dict

        def offered(batch: Arrays) -> Arrays:
            order.extend(named := self.named(batch))
            return named

        shapes = jax.eval_shape(offered, self.example(1))
        return dataclasses.replace(
            found,
            shapes={name: shapes[name].shape[1:] for name in order},
            category_counts=self._preprocessing.category_counts,
        )

    def encode(self, rows: pa.Table) -> Arrays:
        return {
            input_column(name): self._indices(rows)
            if name == CATEGORIES
            else columns.to_numpy(rows, name, column)
            for name, column in self._columns.items()
        }

    def example(self, rows: int) -> Arrays:
        """NumPy keeps this generator's numbers the same."""
        draw, made = np.random.RandomState(0), Arrays()
        for name, column in self._columns.items():
            values: Any = draw.standard_normal(shape := (rows, *column.shape))
            if column.kind in TOKEN_ROWS:
                values = draw.randint(column.vocabulary, size=shape)
                values[:, -1] = 1
            elif column.dtype != "float32":
                values = draw.randint(256 if column.dtype == "uint8" else 2, size=shape)
            elif scale := self._preprocessing.scales.get(name):
                values = (values.reshape(rows, -1) * scale.deviation + scale.mean).reshape(shape)
            made[input_column(name)] = values.astype(column.dtype)
        return made

    def augmented(self, batch: Arrays, key: jax.Array, how: Collection[str]) -> Arrays:
        if not self._processor:
            names = [input_column(n) for n, c in self._columns.items() if c.kind == "image"]
            return {name: augmented(batch[name], key, how) for name in names}
        keys = jax.random.split(key, len(batch[MASK]))
        varied = self._on_device("augment", batch, keys)
        return {input_column(name): array for name, array in varied.items()}

    def named(self, batch: Arrays) -> Arrays:
        """What a model is offered, the main input first."""
        if self._processor:
            fitted = {name: jnp.asarray(it) for name, it in self._preprocessing.fitted.items()}
            return self._on_device("transform", batch, fitted)
        scaled, (first, *others) = self.scale(batch), self._columns.values()
        if first.kind == "sentence":
            tokens, texts = scaled[TEXT].swapaxes(0, 1)
            return of_tokens(tokens, jnp.minimum(texts, 1)) | {"kinds": jnp.maximum(texts - 1, 0)}
        if first.kind == "molecule":
            return {"molecules": scaled[MOLECULE]}
        rows = len(next(iter(scaled.values())))
        flat = [scaled[name].reshape(rows, -1) for name in sorted(scaled) if name != CATEGORIES]
        found = {"numbers": jnp.concatenate(flat, 1) if flat else jnp.zeros((rows, 1))}
        if CATEGORIES in scaled:
            found["category_ids"] = scaled[CATEGORIES]
            flat.append(
                jax.nn.one_hot(scaled[CATEGORIES], sum(map(len, self._vocabularies))).sum(1)
            )
        is_image = first.kind == "image" and not others
        main = {"inputs": next(iter(scaled.values())) if is_image else jnp.concatenate(flat, 1)}
        by_column = {name: scaled[name] for name, it in self._columns.items() if not it.names}
        return main | by_column | found | main

    def _on_device(self, method: str, batch: Arrays, given: Any) -> Arrays:
        arrays = {name: batch[input_column(name)] for name in self._columns}
        if not hasattr(processor := custom_processor.checked(self._preprocessing.row), method):
            return arrays
        with user_code.blamed(custom_processor.KEY, f"{self._processor}.{method}"):
            return dict(getattr(processor, method)(arrays, given))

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
        if name == NUMBERS:
            return self.binned(values, range(column.size))
        scale = self._preprocessing.scales[name]
        mean = np.array(scale.mean, np.float32).reshape(column.shape)
        deviation = np.array(scale.deviation, np.float32).reshape(column.shape)
        return jnp.where(jnp.isfinite(values), (values - mean) / deviation, 0)

    def binned(self, values: Any, places: Sequence[int]) -> jax.Array:
        """Return the features of a table's numbers, of which `values` has those at `places`."""
        scale, at, is_known = (
            self._preprocessing.scales[NUMBERS],
            list(places),
            jnp.isfinite(values),
        )
        mean, deviation = (np.array(it, np.float32)[at] for it in (scale.mean, scale.deviation))
        edges, names = self._edges[at], self._columns[NUMBERS].names
        values = jnp.where(is_known, values, mean)
        if (are_dates := np.array([source_of(names[n]) != names[n] for n in at])).any():
            # A later date is as the last of training, for no trend can be trusted beyond it.
            values = jnp.where(are_dates, values.clip(edges[:, 0], edges[:, -1]), values)
        tamed = MAX_DEVIATIONS * jnp.arcsinh((values - mean) / deviation / MAX_DEVIATIONS)
        bins = _filled_bins(values, edges)
        return jnp.concatenate([tamed[..., None], 1.0 * ~is_known[..., None], bins], -1)


def of_tokens(tokens: jax.Array, segments: jax.Array) -> Arrays:
    return {"tokens": tokens, "segments": segments, "positions": positions_in(segments)}


def _filled_bins(values: jax.Array, edges: np.ndarray) -> jax.Array:
    """How far each value fills each bin between quantiles (Gorishniy et al., 2022).

    A network can then follow sharp turns in one column, as trees do, however skewed that is.
    """
    widths = np.diff(edges)
    filled = jnp.clip((values[..., None] - edges[:, :-1]) / np.where(widths, widths, 1), 0, 1)
    usual = 1 - (np.arange(widths.shape[1], dtype=np.float32) + 0.5) / widths.shape[1]
    return jnp.where(widths > 0, filled - usual, 0)

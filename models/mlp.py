"""A multilayer perceptron over all inputs, flattened.

For a table it is an ensemble whose members share nearly all weights, over a small embedding of
each column (Gorishniy et al., 2022 and 2025).
"""

import itertools
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pydantic import Field

from tpuflow.config.settings import Count, Share
from tpuflow.core.errors import InputError
from tpuflow.core.schema import CATEGORIES, NUMBERS
from tpuflow.models.contracts import MAX_LISTED, ModelConfig, Signature
from tpuflow.models.tasks.inputs import UNSEEN

MOST_DOUBT = 50  # the rows that a category needs to count half, in a column that has very many


class MlpConfig(ModelConfig):
    ABSENT = {"members": 1, "column_width": 0}

    width: Count | None = None
    depth: Annotated[int, Field(ge=0, le=1024)] = 2
    dropout: Share | None = None
    members: Annotated[int, Field(ge=1, le=256)] | None = None
    column_width: Annotated[int, Field(ge=0, le=1024)] | None = None

    def fit(self, signature: Signature) -> Self:
        is_table = signature.inputs.keys() <= {NUMBERS, CATEGORIES} and self.depth > 0
        if not is_table and (self.column_width or ((self.members or 1) > 1 and not self.depth)):
            key = "column_width" if self.column_width else "members"
            raise InputError(f"model.options.{key}: needs a table, and a depth. Remove it.")
        usual = {"width": 256, "dropout": 0.1, **self.ABSENT}
        if is_table:
            members = 8 if signature.outputs <= MAX_LISTED else 1
            usual = {"width": 128, "dropout": 0.05, "members": members, "column_width": 8}
        return self.model_copy(update=usual | self.model_dump(exclude_none=True))


class Mlp(nnx.Module):
    Config = MlpConfig
    BY_CATEGORY = ("categories",)
    SIZES: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {},
        "base": {"width": 1024, "depth": 3},
        "large": {"width": 4096, "depth": 4},
    }

    def __init__(
        self, config: MlpConfig, signature: Signature, *, dtype: Any, rngs: nnx.Rngs
    ) -> None:
        assert config.width and config.dropout is not None
        self.members, self.counts = config.members or 1, signature.category_counts
        self.activation = nnx.relu if config.column_width else nnx.gelu
        features, numbers = max(1, signature.features), signature.inputs.get(NUMBERS)
        if config.column_width and numbers:
            shape = numbers.size, features // numbers.size, config.column_width
            self.columns = nnx.Param(shape[1] ** -0.5 * jax.random.normal(rngs.params(), shape))
            self.column_biases = nnx.Param(jnp.zeros(features := shape[0] * shape[2]))
        widths = [features] + [config.width] * config.depth
        if signature.categories:  # as if the first layer also had an input for each category
            size = signature.categories, config.width if config.depth else signature.outputs
            deviation = (0.05 if self.counts else 0.5) * signature.inputs[CATEGORIES].size ** -0.5
            self.categories = nnx.Param(deviation * jax.random.normal(rngs.params(), size))
        self.layers = nnx.List(
            [nnx.Linear(a, b, dtype=dtype, rngs=rngs) for a, b in itertools.pairwise(widths)]
        )
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)
        self.head = nnx.Linear(widths[-1], signature.outputs, dtype=dtype, rngs=rngs)
        if self.members > 1:  # each has its own scale and shift after the first layer, and scale
            draws = jax.random.normal(rngs.params(), (3, self.members, config.width))
            self.first_scales, self.shifts = nnx.Param(draws[0]), nnx.Param(0.3 * draws[1])
            self.last_scales = nnx.Param(0.3 * draws[2])  # before the head

    def __call__(self, *, numbers: jax.Array, category_ids: jax.Array | None = None) -> jax.Array:
        return self.ensemble(numbers=numbers, category_ids=category_ids).mean(1)

    def ensemble(self, *, numbers: jax.Array, category_ids: jax.Array | None = None) -> jax.Array:
        """Return each member's outputs, as (rows, members, outputs)."""
        hidden = self._hidden(numbers, category_ids)
        outputs = self.head(hidden.reshape(-1, hidden.shape[-1]))
        outputs += 0 if len(self.layers) else self._looked_up(category_ids)
        return outputs.reshape(len(numbers), self.members, -1)

    def embedding(self, *, numbers: jax.Array, category_ids: jax.Array | None = None) -> jax.Array:
        return self._hidden(numbers, category_ids).mean(1)

    def _hidden(self, x: jax.Array, category_ids: jax.Array | None) -> jax.Array:
        rows, dtype = len(x), self.head.dtype
        if hasattr(self, "columns"):
            by_column = x.reshape(rows, *self.columns.shape[:2])
            x = jnp.einsum("rcf,cfe->rce", by_column, self.columns[...]).reshape(rows, -1)
            x = nnx.relu(x + self.column_biases[...])
        for depth, layer in enumerate(self.layers):
            x = layer(x) + (0 if depth else self._looked_up(category_ids))
            if self.members > 1 and not depth:
                x = x[:, None] * self.first_scales[...] + self.shifts[...]
                x = x.reshape(rows * self.members, -1).astype(dtype)
            x = self.dropout(self.activation(x))
        x = x.reshape(rows, self.members, -1)
        return x * self.last_scales[...] if self.members > 1 else x

    def _looked_up(self, indices: jax.Array | None) -> Any:
        """An unseen category adds nothing, and a rare one little. Training leaves some out."""
        if indices is None:
            return 0
        weights = self.dropout(1.0 * (indices != UNSEEN))
        if self.counts:
            doubts = [min(len(column) / 10, MOST_DOUBT) for column in self.counts]
            counts = np.concatenate(self.counts)
            trust = counts / (counts + np.repeat(doubts, list(map(len, self.counts))))
            trusted = jnp.asarray(trust, jnp.float32)[indices]
            if not self.dropout.deterministic:
                trusted = jax.random.bernoulli(self.dropout.rngs(), trusted)
            weights *= trusted
        return (weights[..., None] * self.categories[...][indices]).sum(1).astype(self.head.dtype)

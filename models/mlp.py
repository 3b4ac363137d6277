"""A multilayer perceptron over all inputs, flattened."""

import itertools
from typing import Annotated, Any, ClassVar

import jax
from flax import nnx
from pydantic import Field

from tpuflow.config.settings import Count, Share
from tpuflow.core.schema import CATEGORIES
from tpuflow.models.contracts import ModelConfig, Signature
from tpuflow.models.tasks.inputs import UNSEEN


class MlpConfig(ModelConfig):
    width: Count = 256
    depth: Annotated[int, Field(ge=0, le=1024)] = 2
    dropout: Share = 0.1


class Mlp(nnx.Module):
    Config = MlpConfig
    SIZES: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {},
        "base": {"width": 1024, "depth": 3},
        "large": {"width": 4096, "depth": 4},
    }

    def __init__(
        self, config: MlpConfig, signature: Signature, *, dtype: Any, rngs: nnx.Rngs
    ) -> None:
        widths = [max(1, signature.features)] + [config.width] * config.depth
        if signature.categories:  # as if the first layer also had an input for each category
            shape = signature.categories, config.width if config.depth else signature.outputs
            deviation = 0.5 * signature.inputs[CATEGORIES].size ** -0.5
            self.categories = nnx.Param(deviation * jax.random.normal(rngs.params(), shape))
        self.layers = nnx.List(
            [nnx.Linear(a, b, dtype=dtype, rngs=rngs) for a, b in itertools.pairwise(widths)]
        )
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)
        self.head = nnx.Linear(widths[-1], signature.outputs, dtype=dtype, rngs=rngs)

    def __call__(self, *, numbers: jax.Array, category_ids: jax.Array | None = None) -> jax.Array:
        outputs = self.head(self.embedding(numbers=numbers, category_ids=category_ids))
        return outputs + (0 if len(self.layers) else self._looked_up(category_ids))

    def embedding(self, *, numbers: jax.Array, category_ids: jax.Array | None = None) -> jax.Array:
        x = numbers
        for depth, layer in enumerate(self.layers):
            x = self.dropout(nnx.gelu(layer(x) + (0 if depth else self._looked_up(category_ids))))
        return x

    def _looked_up(self, indices: jax.Array | None) -> Any:
        """An unseen category adds nothing. Training leaves some out, to get used to that."""
        if indices is None:
            return 0
        weights = self.dropout(1.0 * (indices != UNSEEN))
        return (weights[..., None] * self.categories[...][indices]).sum(1).astype(self.head.dtype)

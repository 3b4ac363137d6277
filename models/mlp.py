"""A multilayer perceptron over all inputs, flattened."""

import itertools
import math
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import Field

from tpuflow.core.settings import Count, Share
from tpuflow.models.contracts import Arrays, ModelConfig, Signature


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
        features = sum(math.prod(column.shape) for column in signature.inputs.values())
        widths = [features] + [config.width] * config.depth
        self.layers = nnx.List(
            [nnx.Linear(a, b, dtype=dtype, rngs=rngs) for a, b in itertools.pairwise(widths)]
        )
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)
        self.head = nnx.Linear(widths[-1], signature.outputs, dtype=dtype, rngs=rngs)

    def __call__(self, inputs: Arrays) -> jax.Array:
        flat = [inputs[name].reshape(len(inputs[name]), -1) for name in sorted(inputs)]
        x = jnp.concatenate(flat, axis=-1)
        for layer in self.layers:
            x = self.dropout(nnx.gelu(layer(x)))
        return self.head(x)

"""A model with every kind of state."""

import jax.numpy as jnp
from flax import nnx

from tpuflow.models.contracts import ModelConfig


class Calls(nnx.Variable):
    pass


class Stateful(nnx.Module):
    Config = ModelConfig
    SIZES = {}

    def __init__(self, config, signature, *, dtype, rngs):
        self.first = nnx.Linear(192, 32, rngs=rngs)
        self.norm = nnx.BatchNorm(32, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.head = nnx.Linear(32, signature.outputs, rngs=rngs)
        self.calls = Calls(jnp.zeros((), jnp.int32))

    def __call__(self, images):
        self.calls[...] += 1
        x = self.first(images.reshape(-1, 192))
        return self.head(self.dropout(self.norm(x)))

"""Models whose weights this release stored under the prefix `module.`."""

import flax.linen as nn
import optax
from flax import nnx


class Plain(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.first = nnx.Linear(inputs, 4, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.last = nnx.Linear(4, outputs, rngs=rngs)

    def __call__(self, x):
        return self.last(nnx.tanh(self.norm(self.first(x))))


class Compact(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(4)(x))
        return nn.Dense(self.outputs)(nn.tanh(x))


def momentum(schedule):
    return optax.sgd(schedule, momentum=0.9)

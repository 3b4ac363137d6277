"""Code as users write it, which knows nothing of tpuflow."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from PIL import Image


class Net(nnx.Module):
    def __init__(self, in_features, num_classes, rngs, widths=(32,)):
        self.first = nnx.Linear(in_features, widths[0], rngs=rngs)
        self.norm = nnx.BatchNorm(widths[0], momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.3)
        self.scale = jnp.full(widths[0], 0.5)
        self.last = nnx.Linear(widths[0], num_classes, rngs=rngs)

    def __call__(self, x, rngs):
        return self.last(self.dropout(self.embedding(x), rngs=rngs))

    def embedding(self, x):
        return self.scale * nnx.relu(self.norm(self.first(x.reshape(len(x), -1))))


class LinenNet(nn.Module):
    outputs: int
    widths: tuple = (32,)

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(self.widths[0])(x.reshape(len(x), -1))
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.5)(x))
        return nn.Dense(self.outputs)(nn.Dropout(0.3, deterministic=not train)(x))


class Fixed(nnx.Module):
    def __init__(self, inputs, rngs):
        self.last = nnx.Linear(inputs, 10, rngs=rngs)

    def __call__(self, x):
        return self.last(x.reshape(len(x), -1))


class Unflattened(Fixed):
    def __call__(self, x):
        return self.last(x)


class Pinball:
    """Aims at the label's ninth decile."""

    extends = "regress"
    metrics = {"covered": "higher"}

    def loss(self, outputs, labels):
        return jnp.maximum(0.9 * (labels - outputs), 0.1 * (outputs - labels))

    def covered(self, outputs, labels):
        return outputs >= labels


class Averaged:
    extends = "classify"

    def loss(self, outputs, labels):
        return optax.softmax_cross_entropy_with_integer_labels(outputs, labels).mean()


class TokenNumbers:
    extends, metrics = "language", {"number": "higher"}

    def number(self, outputs, labels):
        return labels


def momentum(schedule):
    return optax.chain(optax.add_noise(1e-4, 0.5, key=0), optax.sgd(schedule, momentum=0.9))


class Squares:
    versions, reads = {"train": 1, "test": 1}, []

    def parts(self):
        return self.versions

    def rows(self, part):
        self.reads.append(part)
        row = {}  # one for all, as a reader with a buffer has
        for number in range(60 * self.versions[part]):
            shade = np.full((8, 8, 3), 200 * (number % 2) + number // 4, np.uint8)
            shade[0, 0] = number, len(part), 0
            with Image.fromarray(shade) as row["image"]:
                row["label"] = ["dark", "light"][number % 2]
                yield row

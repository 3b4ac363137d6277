"""Models, tasks and processors as researchers write them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from tpuflow.models import call
from tpuflow.models.decoder.model import Decoder

WIDTH, DEPTH = 32, 6


class Block(nnx.Module):
    def __init__(self, rngs, axes):
        def start(names):
            return nnx.with_partitioning(nnx.initializers.lecun_normal(), names)

        self.up = nnx.Linear(WIDTH, 8 * WIDTH, kernel_init=start(axes), rngs=rngs)
        self.norm = nnx.BatchNorm(8 * WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1)
        self.down = nnx.Linear(8 * WIDTH, WIDTH, kernel_init=start(axes[::-1]), rngs=rngs)

    def __call__(self, x, rngs, scaled):
        added = self.down(self.dropout(nnx.gelu(self.norm(self.up(x))), rngs=rngs))
        return x + (added / 2 if scaled else added)


class Deep(nnx.Module):
    sharding_rules = {"wide": "tensor"}

    def __init__(self, outputs, rngs, axes=(None, "wide")):
        self.first = nnx.Linear(3, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs, axes) for _ in range(DEPTH)])
        self.head = nnx.Linear(WIDTH, outputs, rngs=rngs)

    def __call__(self, x, rngs):
        x = self.first(x.reshape(len(x), -1, 3))
        for block in self.blocks:
            x = block(x, rngs, True)
        return self.head(x.mean(1))


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        def start(names):
            return nn.with_logical_partitioning(nn.initializers.lecun_normal(), names)

        hidden = nn.Dense(8 * WIDTH, kernel_init=start(("embed", "mlp")), name="up")(x)
        hidden = nn.gelu(nn.BatchNorm(use_running_average=not train)(hidden))
        hidden = nn.Dropout(0.1, deterministic=not train)(hidden)
        return x + nn.Dense(WIDTH, kernel_init=start(("mlp", "embed")))(hidden)


class LinenDeep(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(WIDTH)(x.reshape(len(x), -1, 3))
        for _ in range(DEPTH):
            x = LinenBlock()(x, train)
        return nn.Dense(self.outputs, name="head")(x.mean(1))


class MyDecoder(Decoder):
    pass


class Bag(nnx.Module):
    """Reads a text, whatever the order of its tokens."""

    processor = "text"

    def __init__(self, vocabulary, outputs, rngs):
        self.embed = nnx.Embed(vocabulary, outputs, rngs=rngs)

    def __call__(self, tokens, segments):
        return (self.embed(tokens) * segments[..., None]).sum(1)


class Bigram(nnx.Module):
    def __init__(self, vocabulary, rngs):
        self.embed = nnx.Embed(vocabulary, vocabulary, rngs=rngs)

    def __call__(self, tokens):
        return self.embed(tokens)


class Curious(Bigram):
    def __call__(self, tokens, mood):
        return self.embed(tokens)


class Smoothed:
    extends = "language"
    metrics = {"nll": "lower"}

    def loss(self, outputs, labels):
        return 0.9 * self.nll(outputs, labels) - 0.1 * jax.nn.log_softmax(outputs).mean(-1)

    def nll(self, outputs, labels):
        return optax.softmax_cross_entropy_with_integer_labels(outputs, labels)


class Auc:
    def counts(self, outputs, labels):
        bins = jax.nn.one_hot((jax.nn.softmax(outputs)[:, 1] * 4095).astype(int), 4096)
        return jax.nn.one_hot(labels, 2)[:, :, None] * bins[:, None]

    def value(self, counts):
        negatives, positives = counts
        wins = positives @ (negatives.cumsum() - negatives / 2)
        return wins / max(1, positives.sum() * negatives.sum())


class Ranked:
    extends = "classify"
    metrics = {"auc": "higher"}
    auc = Auc()


class Window:
    def encode(self, row):
        series = np.asarray(row["Series"], float)
        return {"past": series[:4], **({"label": series[4:, 0]} if len(series) > 4 else {})}

    def fit(self, rows):
        return {"mean": rows["past"].mean((0, 1))}

    def transform(self, batch, fitted):
        return batch | {"past": batch["past"] - fitted["mean"]}


class Forecaster(nnx.Module):
    processor = Window

    def __init__(self, inputs, input_shapes, rngs):
        self.layer = nnx.Linear(inputs, input_shapes["label"][0], rngs=rngs)

    def __call__(self, past):
        return self.layer(past.reshape(len(past), -1))


class Forecast:
    def forward(self, models, batch, keys):
        return models["model"](batch["past"])

    def loss(self, outputs, labels):
        return jnp.abs(outputs - labels).mean(1)

    predict = forward


def series(number):
    return np.random.default_rng(number).normal(size=(6, 2)) + np.array([0, 50])


class Readings:
    def parts(self):
        return {"train": 1, "test": 1}

    def rows(self, part):
        numbers = range(200) if part == "train" else range(200, 230)
        yield from ({"series": series(number)} for number in numbers)


class Reconstruct:
    """With no `predict`, so that each row gets its loss."""

    def forward(self, models, batch, keys):
        return models["model"](batch["inputs"]) - batch["inputs"]

    def loss(self, outputs, labels):
        return (outputs**2).mean(1)


class Autoencoder(nnx.Module):
    def __init__(self, inputs, rngs):
        self.layers = nnx.Sequential(
            nnx.Linear(inputs, 4, rngs=rngs), nnx.Linear(4, inputs, rngs=rngs)
        )

    def __call__(self, x):
        return self.layers(x)


class Coupled(Reconstruct):
    couples_rows = True


class Codes:
    def encode(self, row):
        return {"code": int(row["code"])}


class Lookup(nnx.Module):
    """Flax gives NaN for a code that is beyond the table."""

    processor = Codes

    def __init__(self, outputs, rngs):
        self.embed = nnx.Embed(100, outputs, rngs=rngs)

    def __call__(self, code):
        return self.embed(code)


class Distill:
    extends = "classify"
    frozen = {"teacher": "teacher", "reference": "start"}
    metrics = {"from_teacher": "lower", "from_start": "higher"}

    def forward(self, models, batch, keys):
        return tuple(call(models[name], batch) for name in ("model", "teacher", "reference"))

    def loss(self, outputs, labels):
        return optax.softmax_cross_entropy(outputs[0], jax.nn.softmax(outputs[1]))

    def from_teacher(self, outputs, labels):
        return abs(jax.nn.softmax(outputs[0]).max(1) - jax.nn.softmax(outputs[1]).max(1))

    def from_start(self, outputs, labels):
        return abs(jax.nn.softmax(outputs[0]).max(1) - jax.nn.softmax(outputs[2]).max(1))

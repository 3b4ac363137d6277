"""Two towers that bring a query near to the product that it led to, on dict batches."""

import itertools
import zlib

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax

BUCKETS, WORDS = 1024, 6
# Shoppers and the catalogue have different words for each thing.
COLOURS = {"red": "crimson", "blue": "navy", "green": "olive", "grey": "slate", "white": "ivory"}
SIZES = {"small": "compact", "big": "oversized", "tall": "high", "wide": "broad"}
MATERIALS = {"wooden": "oak", "metal": "steel", "soft": "velvet", "woven": "rattan"}
THINGS = {"couch": "sofa", "light": "lamp", "seat": "chair", "desk": "bureau", "bed": "divan"}


class Clicks:
    def parts(self):
        return {"clicks": 1}

    def rows(self, part):
        for words in itertools.product(*(it.items() for it in (SIZES, COLOURS, MATERIALS, THINGS))):
            query, title = map(" ".join, zip(*words, strict=True))
            yield {"query": query, "title": title}


class Words:
    def encode(self, row):
        return {name: self.ids(row[name]) for name in ("query", "title")}

    def ids(self, text):
        ids = [1 + zlib.crc32(word.encode()) % (BUCKETS - 1) for word in text.lower().split()]
        return np.array((ids + [0] * WORDS)[:WORDS])


class Tower(nn.Module):
    width: int

    @nn.compact
    def __call__(self, ids, train):
        x = (nn.Embed(BUCKETS, self.width)(ids) * (ids > 0)[..., None]).sum(1)
        x = nn.Dense(self.width)(nn.gelu(nn.Dropout(0.1, deterministic=not train)(x)))
        return x / jnp.sqrt((x**2).sum(-1, keepdims=True) + 1e-6)


class Towers(nn.Module):
    processor = Words
    width: int = 32

    @nn.compact
    def __call__(self, batch, train):
        queries = Tower(self.width, name="queries")(batch["query"], train)
        return queries, Tower(self.width, name="titles")(batch["title"], train)


class Contrastive:
    couples_rows = True  # the other rows of a batch are a row's negatives
    metrics = {"recall_at_1": "higher"}

    def forward(self, models, batch, keys):
        queries, titles = models["model"](batch)
        return jnp.where(batch["mask"], 10 * queries @ titles.T, -1e9)

    def loss(self, outputs, labels):
        return optax.softmax_cross_entropy_with_integer_labels(outputs, jnp.arange(len(outputs)))

    def recall_at_1(self, outputs, labels):
        return outputs.argmax(1) == jnp.arange(len(outputs))

    def predict(self, models, batch, keys):
        queries, titles = models["model"](batch)
        return {"prediction": titles, "query_vector": queries, "score": (queries * titles).sum(1)}

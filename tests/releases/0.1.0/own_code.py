"""The code in that release's page on users' own code, with what the page leaves to its reader."""

import optax
from flax import linen as nn


def latest_change():
    return "2026-01-31"


def query(part):
    first = {"train-2025": 0, "train-2026": 60, "test": 120}[part]
    return ({"x": n % 13, "y": n % 7, "label": 9 * (n % 13)} for n in range(first, first + 60))


class Net(nn.Module):
    outputs: int
    width: int = 32

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(nn.Dense(self.width)(x)))
        return nn.Dense(self.outputs)(nn.Dropout(0.1, deterministic=not train)(x))


class Huber:  # task: "tasks:Huber"
    extends = "regress"  # or "classify", whose rows and predictions it takes
    metrics = {"within_five": "higher"}  # methods, and the direction that is better

    def loss(self, outputs, labels):
        return optax.huber_loss(outputs, labels, delta=5)

    def within_five(self, outputs, labels):
        return abs(outputs - labels) < 5


def nesterov(schedule):  # train.optimizer: "optimizers:nesterov"
    return optax.sgd(schedule, momentum=0.9, nesterov=True)


class Orders:  # data.source or predict.source: "orders:Orders"
    def parts(self):  # each part's name, and its version
        return {"train-2025": "final", "train-2026": latest_change(), "test": "1"}

    def rows(self, part):
        yield from query(part)  # dicts of numbers, text, arrays or Pillow images

"""TFDS builders, as a user would write them."""

import numpy as np
import tensorflow_datasets as tfds


def measurements(split):
    random = np.random.default_rng(len(split))
    for index in range({"train": 1500, "test": 40}[split]):
        size = random.normal(1e6 + index % 2, 0.3, 3)
        yield {
            "serial": f"{split}-{index}",
            "body": {"size": size, "age": index % 7},
            "kind": ["even", "odd"][index % 2],
        }


class Measurements(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        body = {"size": tfds.features.Tensor(shape=(3,), dtype=np.float32), "age": np.int64}
        features = {
            "serial": tfds.features.Text(),
            "body": body,
            "kind": tfds.features.ClassLabel(names=["odd", "even"]),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("body", "kind"),
        )

    def _split_generators(self, dl_manager):
        return {split: self._generate_examples(split) for split in ("train", "test")}

    def _generate_examples(self, split):
        for index, row in enumerate(measurements(split)):
            row["body"]["size"] = row["body"]["size"].astype(np.float32)
            yield index, row


class Empty(Measurements):
    def _generate_examples(self, split):
        yield from ()


class Broken(Measurements):
    def _generate_examples(self, split):
        yield from {}["the builder's own mistake"]


def orders():
    """The colour decides, and its number says nothing of how."""
    for number in range(400):
        colour, town = ["red", "green", "blue", "grey"][number % 4], f"town {number % 7}"
        late = "late" if colour in ("red", "blue") else "early"
        yield {"serial": f"o{number}", "colour": colour, "town": town, "price": number / 8} | {
            "note": f"order {number} came {late}",
            "answer": f"it was {late}",
            "messages": [
                {"role": "user", "content": f"order {number}?"},
                {"role": "assistant", "content": late},
            ],
            "came": late,
        }


class Orders(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    KEYS = None

    def _info(self):
        text = tfds.features.Text
        features = {name: text() for name in ("serial", "town", "note", "answer")} | {
            "colour": tfds.features.ClassLabel(names=["red", "green", "blue", "grey"]),
            "price": np.float32,
            "messages": tfds.features.Sequence({"role": text(), "content": text()}),
            "came": tfds.features.ClassLabel(names=["early", "late"]),
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=self.KEYS
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        return enumerate(orders())


class Notes(Orders):
    KEYS = ("note", "came")


class Answers(Orders):
    KEYS = ("note", "answer")

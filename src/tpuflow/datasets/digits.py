"""The quick start's dataset. It also shows how to write a builder that needs no TensorFlow."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image


class Digits(tfds.core.GeneratorBasedBuilder):
    """The 1,797 handwritten digits in scikit-learn; every fifth is a test row."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description="Optical Recognition of Handwritten Digits (Alpaydin and Kaynak, UCI).",
            features=tfds.features.FeaturesDict(
                {
                    "image": tfds.features.Image(shape=(8, 8, 1)),
                    "label": tfds.features.ClassLabel(num_classes=10),
                }
            ),
            supervised_keys=("image", "label"),
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {split: self._generate_examples(split) for split in ("train", "test")}

    def _generate_examples(self, split: str) -> Iterator[tuple[int, dict[str, Any]]]:
        from sklearn.datasets import load_digits

        digits = load_digits()
        for index, (ink, label) in enumerate(zip(digits.images, digits.target, strict=True)):
            if (index % 5 == 0) == (split == "test"):
                # TFDS encodes a PIL image itself, but calls TensorFlow for an array.
                image = Image.fromarray(np.round(ink * 255 / 16).astype(np.uint8))
                yield index, {"image": image, "label": label}

"""A TFDS builder for Fashion-MNIST's four files, as Debian's dataset-fashion-mnist has them."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"]
CLASSES += ["Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


class FashionFiles(tfds.core.GeneratorBasedBuilder):
    """Zalando's pictures of clothing (Xiao, Rasul and Vollgraf, 2017)."""

    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = "Name the folder of the four .gz files in data.manual_dir."

    def _info(self) -> tfds.core.DatasetInfo:
        image, label = (
            tfds.features.Image(shape=(28, 28, 1)),
            tfds.features.ClassLabel(names=CLASSES),
        )
        features = tfds.features.FeaturesDict({"image": image, "label": label})
        return tfds.core.DatasetInfo(
            builder=self, features=features, supervised_keys=("image", "label")
        )

    def _split_generators(self, manager: Any) -> dict[str, Iterator[tuple[int, dict[str, Any]]]]:
        folder = Path(manager.manual_dir)
        names = {"train": "train", "test": "t10k"}
        return {split: self._generate_examples(folder, name) for split, name in names.items()}

    def _generate_examples(self, folder: Path, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
        pixels = gzip.decompress((folder / f"{name}-images-idx3-ubyte.gz").read_bytes())[16:]
        labels = gzip.decompress((folder / f"{name}-labels-idx1-ubyte.gz").read_bytes())[8:]
        images = np.frombuffer(pixels, np.uint8).reshape(-1, 28, 28)
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            yield number, {"image": Image.fromarray(image), "label": label}

"""Trains `cnn` on a thousand images of Fashion-MNIST, with and without augmentation.

    apt install dataset-fashion-mnist && python benchmarks/augmentation.py

It prints the test accuracy on 2,000 others, for each of three seeds.
"""

import gzip
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import tpuflow

FILES = Path("/usr/share/datasets/fashion-mnist")
SPLITS = {"train": ("train", 1000), "test": ("t10k", 2000)}
SETTINGS = """
name: clothes
data: {source: images, validation_share: 0}
model: {name: cnn}
train: {steps: 2000, batch_size: 32}
checkpoint: {every_steps: 2000}
"""


def write_images(folder: Path) -> None:
    for split, (stem, count) in SPLITS.items():
        pixels, labels = (
            np.frombuffer(gzip.decompress((FILES / f"{stem}-{kind}-ubyte.gz").read_bytes()), "u1")
            for kind in ("images-idx3", "labels-idx1")
        )
        for number, image in enumerate(pixels[16:].reshape(-1, 28, 28)[:count]):
            (place := folder / split / str(labels[8 + number])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(place / f"{number}.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place:
        write_images(Path(place, "images"))
        (config := Path(place, "settings.yaml")).write_text(SETTINGS)
        for augment in ("none", "[crop, flip, colour, mixup]"):
            changes = ([f"train.augment={augment}", f"train.seed={seed}"] for seed in range(3))
            found = [tpuflow.run(config, overrides=it).metrics["accuracy"] for it in changes]
            print(json.dumps({"augment": augment, "accuracy": found}), flush=True)

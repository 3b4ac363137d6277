"""ResNet-50 on a folder of photos, from the command to Parquet, against its forward pass alone."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import programs
import pyarrow.parquet as pq
from figures import Bench, Figure
from PIL import Image
from sklearn.datasets import load_sample_images

MODEL, PHOTOS, BATCH = "hf:microsoft/resnet-50", 2048, 32


def measure(bench: Bench) -> Iterator[Figure]:
    write_photos(source := bench.folder / "photos")
    predict = {"source": str(source), "model": MODEL, "batch_size": BATCH}
    ours, theirs = [], []
    for number in range(bench.rounds):
        config = programs.settings_file(bench.folder / str(number), {"predict": predict})
        ran = programs.run(config, "--pipeline", "predict")
        assert pq.read_table(ran.result["predictions"])["error"].null_count == PHOTOS
        ours.append(PHOTOS / ran.seconds)
        bare = programs.peer(
            "forward.py", ran.result["model"], BATCH, PHOTOS // 4, like_workers=True
        )
        theirs.append(bare["rows_per_second"])
    name = "Photos/s, files to Parquet, over the whole command"
    yield Figure(name, "The bare jitted forward pass", ours, theirs, "≥ 0.85")


def write_photos(folder: Path) -> None:
    """Crops of scikit-learn's two photos, as JPEG files of the size that is usual in ImageNet."""
    folder.mkdir()
    whole, draw = load_sample_images().images, np.random.default_rng(0)
    for number in range(PHOTOS):
        top, left = draw.integers((52, 140))
        crop = whole[number % 2][top : top + 375, left : left + 500]
        Image.fromarray(crop).save(folder / f"{number}.jpg", quality=90)

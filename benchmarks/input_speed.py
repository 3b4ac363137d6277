"""Training input on Fashion-MNIST: its speed beside Grain's, and whether it shuffles well enough.

    pip install grain '.[tensorflow]' && python benchmarks/input_speed.py

It needs the files that `examples/fashion_mnist.yaml` names. Both readers give shuffled batches of
decoded images on the host. Grain is tried with and without threads, and its better figure counts.
"""

import io
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from PIL import Image

from tpuflow.config.settings_file import load_settings
from tpuflow.core.offline import offline_environment
from tpuflow.data.batch_order import BatchOrder
from tpuflow.data.batches import host_batches
from tpuflow.data.blocks import Blocks
from tpuflow.preflight.preparation import prepare
from tpuflow.preflight.resolution import resolve
from tpuflow.runs.dataset import Dataset

EXAMPLE = Path(__file__).parents[1] / "examples/fashion_mnist.yaml"
BATCH, ROWS = 256, 51_200


def rate(batches: Iterator[Any]) -> int:
    """From a cold start, over nearly one epoch."""
    start = time.perf_counter()
    assert sum(len(batch["label"]) for batch in itertools.islice(batches, ROWS // BATCH)) == ROWS
    return round(ROWS / (time.perf_counter() - start))


def speeds(folder: Path) -> tuple[dict[str, float], Any]:
    import grain
    import tensorflow_datasets as tfds

    from tpuflow.models.tasks.classify import Classify

    run = resolve(load_settings(EXAMPLE, [f"storage={folder}"]), "train", "speed")
    dataset = Dataset.read(prepare(run).dataset)
    blocks = Blocks(run.layout, dataset.splits["train"])
    task, order = Classify(dataset.preprocessing), BatchOrder(blocks.sizes, BATCH, 0)
    ours = rate(host_batches(blocks, task, order, np.arange(BATCH), itertools.count()))
    builder = tfds.builder_from_directory(next(folder.rglob("dataset_info.json")).parent)
    shuffled = grain.MapDataset.source(builder.as_data_source("train")).shuffle(0).batch(BATCH)
    options = (grain.ReadOptions(threads, 2 * threads) for threads in (0, 2, 16))
    theirs = max(rate(iter(shuffled.to_iter_dataset(option))) for option in options)
    return {"tpuflow": ours, "grain": theirs, "ratio": round(ours / theirs, 1)}, builder


def accuracies(folder: Path, builder: Any) -> dict[str, float]:
    """The test split, and so each score, is the same for both orders."""
    tables = {
        split: pa.Table.from_pylist(list(map(_as_png, builder.as_data_source(split))))
        for split in ("train", "test")
    }
    found: dict[str, float] = {}
    for name, train in (
        ("shuffled", tables["train"]),
        ("sorted", tables["train"].sort_by("label")),
    ):
        (folder / name).mkdir()
        pq.write_table(train, folder / name / "train.parquet")
        pq.write_table(tables["test"], folder / name / "test.parquet")
        settings = {"name": name, "data": {"source": name}, "model": {"name": "mlp"}}
        (config := folder / f"{name}.yaml").write_text(yaml.safe_dump(settings))
        command = [sys.executable, "-P", "-m", "tpuflow", "run", config, "--json"]
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        found[name] = result["metrics"]["accuracy"]
    return found


def _as_png(row: dict[str, Any]) -> dict[str, Any]:
    Image.fromarray(row["image"][..., 0]).save(content := io.BytesIO(), "PNG")
    return {"image": content.getvalue(), "label": int(row["label"])}


if __name__ == "__main__":
    os.environ.update(offline_environment(), JAX_PLATFORMS="cpu")
    with tempfile.TemporaryDirectory() as place:
        figures, fashion = speeds(Path(place))
        print(
            json.dumps({"rows_per_second": figures, "accuracy": accuracies(Path(place), fashion)})
        )

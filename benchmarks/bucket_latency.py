"""How much of their speed the readers keep when each request to a bucket takes 30 ms longer.

    PYTHONPATH=tests python benchmarks/bucket_latency.py [ROUNDS]

It needs SeaweedFS's `weed` on the path. A proxy in another process stands before that server, with
or without the delay. Each reader starts cold and gives batches of 224-pixel images, as a task
encodes them. No model runs, so there is no computation for the waits to hide behind.
"""

import asyncio
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from support.delaying import delaying
from support.servers import BUCKET, s3_server
from tpuflow.config.settings_file import settings_from
from tpuflow.core import storage
from tpuflow.core.layout import Layout
from tpuflow.core.offline import offline_environment
from tpuflow.data.batch_order import BatchOrder
from tpuflow.data.batches import host_batches
from tpuflow.data.blocks import Blocks, Sample
from tpuflow.data.prefetch import prefetch
from tpuflow.preflight.preparation import prepare
from tpuflow.preflight.resolution import resolve
from tpuflow.runs.dataset import Dataset, Shard

DELAY_SECONDS = 0.03
SIDE, BATCH = 224, 256
IMAGES, COPIES = 1280, 6  # each copy of the prepared shards has a footer of its own to fetch


def serve_proxy(url: str, delay: Any, requests: Any, pipe: Any) -> None:
    async def hold(_: str) -> None:
        requests.value += 1
        await asyncio.sleep(delay.value)

    with delaying(url, hold) as own:
        pipe.send(own)
        threading.Event().wait()


def stored(folder: Path, bucket: Layout) -> tuple[Dataset, list[Shard]]:
    """Smooth pictures with some grain, which shrink about as little as photos do."""
    random = np.random.default_rng(0)
    for index in range(IMAGES):
        coarse = Image.fromarray(random.integers(0, 256, (7, 7, 3), np.uint8))
        pixels = np.asarray(coarse.resize((SIDE, SIDE))) // 2
        pixels += random.integers(0, 16, pixels.shape, np.uint8)
        (place := folder / "images" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(place / f"{index}.jpg", quality=90)
    data = {"source": str(folder / "images"), "image_size": SIDE}
    given = {"name": "x", "storage": str(folder / "storage"), "model": {"name": "cnn"}}
    run = resolve(settings_from(given | {"data": data}, ()), "train", "latency")
    dataset, shards = Dataset.read(prepare(run).dataset), []
    for copy in range(COPIES):
        for shard in dataset.splits["train"]:
            shards.append(shard.model_copy(update={"path": f"{copy}/{shard.path}"}))
            storage.copy(run.layout.shards(shard.path), bucket.shards(shards[-1].path))
    return dataset, shards


def readers(dataset: Dataset) -> dict[str, Callable[[Blocks], Iterable[Any]]]:
    from tpuflow.models.tasks.classify import Classify

    task = Classify(dataset.preprocessing)

    def training(blocks: Blocks) -> Iterator[Any]:
        order, steps = BatchOrder(blocks.sizes, BATCH, 0), range(blocks.rows // BATCH)
        return host_batches(blocks, task, order, np.arange(BATCH), steps)

    def in_order(blocks: Blocks) -> Iterator[Any]:
        return map(task.encode, blocks.batches(0, blocks.rows, BATCH))

    return {
        "training": training,
        "validation": lambda blocks: in_order(Sample(blocks, blocks.rows // 2)),
        "prediction": in_order,
    }


def main(rounds: int = 3) -> None:
    os.environ.update(offline_environment(), JAX_PLATFORMS="cpu")
    spawn = multiprocessing.get_context("spawn")
    delay, requests, (pipe, far) = spawn.RawValue("d"), spawn.RawValue("q"), spawn.Pipe()
    with tempfile.TemporaryDirectory() as folder, s3_server(Path(folder)) as environment:
        arguments = environment["AWS_ENDPOINT_URL"], delay, requests, far
        spawn.Process(target=serve_proxy, args=arguments, daemon=True).start()
        os.environ.update(environment, AWS_ENDPOINT_URL=pipe.recv())
        dataset, shards = stored(Path(folder), bucket := Layout(f"s3://{BUCKET}"))

        def rate(read: Callable[[Blocks], Iterable[Any]], seconds: float) -> float:
            delay.value, requests.value, began = seconds, 0, time.perf_counter()
            rows = sum(len(batch["label"]) for batch in prefetch(read(Blocks(bucket, shards))))
            return rows / (time.perf_counter() - began)

        figures = {}
        for name, read in readers(dataset).items():
            rate(read, 0)  # so that the server has its files in memory
            pairs = [(rate(read, 0), rate(read, DELAY_SECONDS)) for _ in range(rounds)]
            ratios = sorted(round(slow / fast, 2) for fast, slow in pairs)
            figures[name] = {
                "images_per_second": round(statistics.median(fast for fast, _ in pairs)),
                "with_delay": round(statistics.median(slow for _, slow in pairs)),
                "ratio": statistics.median(ratios),
                "ratios": ratios,
                "requests": requests.value,
            }
        print(json.dumps(figures | {"blocks": len(Blocks(bucket, shards).sizes)}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""Predicts tables of several lengths on several slices, and one through seeded kills.

    python benchmarks/exactly_once.py [KILLS] [ROWS ...]

The steps are called directly, and start their workers as in a pipeline. Anything wrong fails an
assertion.
"""

import contextlib
import json
import os
import random
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from tpuflow.checkpoints.export import export
from tpuflow.components.predict.work import predict
from tpuflow.config import overrides
from tpuflow.config.settings_file import settings_from
from tpuflow.core.errors import Interrupted
from tpuflow.core.offline import offline_environment
from tpuflow.launch.training import train
from tpuflow.preflight.preparation import prepare
from tpuflow.preflight.resolution import resolve

SLICES = ("cpu-1", "cpu-8", "cpu-2x4")


def write_rows(path: Path, count: int) -> Path:
    x, y = np.random.default_rng(count).normal(size=(2, count))
    columns = {"code": [f"{n:05}" for n in range(count)], "x": x, "y": y, "label": x > y}
    pyarrow.csv.write_csv(pa.table(columns), path)
    return path


def started(folder: Path, pipeline: str, run_id: str, *changes: str) -> tuple:
    given = {"name": "once", "storage": str(folder), "data": {"id": "code"}}
    run = resolve(settings_from(given, overrides.parse(changes)), pipeline, run_id)
    return run, prepare(run)


def predicted(folder: Path, run_id: str, *changes: str) -> pa.Table:
    # Or one run would copy another's predictions.
    shutil.rmtree(folder / "results", ignore_errors=True)
    return pq.read_table(predict(*started(folder, "predict", run_id, *changes), None).uri)


def compare(found: pa.Table, expected: pa.Table, rows: int) -> float:
    assert found["id"].to_pylist() == [f"{n:05}" for n in range(rows)]
    assert found["prediction"].equals(expected["prediction"])
    return float(np.abs(found["score"].to_numpy() - expected["score"].to_numpy()).max())


def stored(folder: Path) -> dict[Path, int]:
    return {file: file.stat().st_mtime_ns for file in folder.glob("predictions/killed/part-*")}


def kill_later(folder: Path, shards: int, delay: float, victim: int | None) -> None:
    while len(stored(folder)) < shards:
        time.sleep(0.001)
    time.sleep(delay)
    workers = psutil.Process().children()
    for worker in workers if victim is None else [workers[victim % len(workers)]]:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()


def through_kills(folder: Path, kills: int, *changes: str) -> tuple[pa.Table, int]:
    """Also return how many stored shards were written again."""
    draw, known = random.Random(0), dict[Path, int]()
    for _ in range(kills):
        when = (
            len(stored(folder)) + draw.randint(1, 6),
            draw.random() / 100,
            draw.choice([0, 1, None]),
        )
        threading.Thread(target=kill_later, args=(folder, *when), daemon=True).start()
        try:
            predicted(folder, "killed", *changes, f"accelerator={draw.choice(SLICES)}")
        except Interrupted:
            known = stored(folder) | known
        else:
            raise AssertionError("it ended before the kill")
    table = predicted(folder, "killed", *changes, "accelerator=cpu-2x4")
    now = stored(folder)
    return table, sum(now[file] != written for file, written in known.items())


def main(kills: int = 20, *counts: int) -> None:
    os.environ.update(offline_environment(), JAX_PLATFORMS="cpu")
    with tempfile.TemporaryDirectory() as name:
        folder, os.environ["TMPDIR"] = Path(name), name
        source = f"data.source={write_rows(folder / 'train.csv', 500)}"
        run, prepared = started(
            folder, "train", "train", source, "model.name=mlp", "train.steps=20"
        )
        model, gaps = f"predict.model={export(run, train(run, prepared)).uri}", []
        for rows in counts or (1, 7, 1000, 1001):
            changes = model, f"predict.source={write_rows(folder / f'{rows}.csv', rows)}"
            slices = SLICES[:1] if counts else SLICES
            tables = [
                predicted(folder, f"{rows}-{s}", *changes, f"accelerator={s}") for s in slices
            ]
            gaps += [compare(table, tables[0], rows) for table in tables]
        table, again = through_kills(folder, kills, *changes, "predict.shard_rows=2")
        gaps.append(compare(table, tables[0], rows))
    assert not again and max(gaps) < 1e-5
    print(json.dumps({"kills": kills, "shards_written_again": again, "score_gap": max(gaps)}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

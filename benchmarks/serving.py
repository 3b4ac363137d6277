"""Times `tpuflow serve` on loopback, beside `load_model` and a route that does nothing.

    python benchmarks/serving.py [--clients 32] [--seconds 60] [--promotions 1]

The model is the default `mlp`, on 14 numbers and 6 categories. Each request has one row. Under
load, the champion changes at even intervals, and each reply is compared with `load_model`'s for the
version that it names. The clients share the machine with the server.
"""

import argparse
import asyncio
import collections
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np
import pandas as pd
import psutil
import yaml

import tpuflow

COMMAND = [sys.executable, "-m", "tpuflow"]


def trained(folder: Path) -> tuple[Path, list[dict], list[str]]:
    """Return the settings, some rows and two versions, of which the first is the champion."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({f"number {n}": random.normal(size=4000).round(3) for n in range(14)})
    for n in range(6):
        frame[f"kind {n}"] = random.choice(["north", "south", "east", "west"], 4000)
    label = frame["number 0"] * frame["number 1"] + (frame["kind 0"] == "east") > 0.3
    frame.assign(label=label).to_csv(folder / "rows.csv", index=False)
    settings = {"name": "table", "data": {"source": "rows.csv"}, "model": {"name": "mlp"}}
    (config := folder / "settings.yaml").write_text(yaml.safe_dump(settings))
    changes = [["train.steps=200"], ["train.steps=100", "promote.mode=manual"]]
    models = [tpuflow.run(config, overrides=it).model for it in changes]
    return config, frame[:256].to_dict("records"), models


def median_ms(seconds: list[float]) -> float:
    return round(1000 * statistics.median(seconds), 2)


async def measure(url, server, config, rows, expected, options) -> dict:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def timed(number: int | None) -> tuple[float, str]:
            began, body = time.perf_counter(), {"instances": [rows[(number or 0) % len(rows)]]}
            asked = (
                session.get(url) if number is None else session.post(f"{url}:predict", json=body)
            )
            async with asked as reply:
                found = await reply.json()
            took = time.perf_counter() - began
            if reply.status != 200 or number is None:
                return took, f"status {reply.status}"
            wanted = expected[version := found["model_version"]][number % len(rows)]
            return took, version if abs(
                found["predictions"][0]["score"] - wanted
            ) < 1e-5 else "wrong"

        bare = [(await timed(None))[0] for _ in range(300)]
        alone = [(await timed(number))[0] for number in range(300)]
        end, times, outcomes = time.monotonic() + options.seconds, [], collections.Counter()

        async def client(number: int) -> None:
            while time.monotonic() < end:
                took, outcome = await timed(number := number + 1)
                times.append(took)
                outcomes[outcome] += 1

        async def promote(number: int) -> None:
            await asyncio.sleep(options.seconds * number / (options.promotions + 1))
            arguments = "models", "promote", str(config), list(expected)[number % 2]
            process = await asyncio.create_subprocess_exec(*COMMAND, *arguments, stdout=sys.stderr)
            await process.wait()

        async def memory(twelfth: int) -> int:
            await asyncio.sleep(options.seconds * twelfth / 12)
            return psutil.Process(server.pid).memory_info().rss >> 20

        sizes, *_ = await asyncio.gather(
            asyncio.gather(*map(memory, range(13))),
            *map(promote, range(1, options.promotions + 1)),
            *(client(8 * number) for number in range(options.clients)),
        )
    return {
        "empty_route_ms": median_ms(bare),
        "one_client_ms": median_ms(alone),
        "under_load_ms": median_ms(times),
        "under_load_p99_ms": round(1000 * np.quantile(times, 0.99), 1),
        "requests_a_second": round(len(times) / options.seconds),
        "replies": outcomes,
        "failed": sum(count for name, count in outcomes.items() if name not in expected),
        "resident_mib": sizes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("clients", 32), ("seconds", 60), ("promotions", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (config, rows, models), expected, in_process = trained(Path(folder)), {}, []
        for uri in models:
            model = tpuflow.load_model(uri)
            expected[Path(uri).name] = model.predict(rows)["score"].to_pylist()
        for row in rows[:30]:
            began = time.perf_counter()
            model.predict([row])
            in_process.append(time.perf_counter() - began)
        command = [*COMMAND, "serve", config, "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                url = next(it for line in server.stderr for it in re.findall(r"http://\S+", line))
                found = asyncio.run(measure(url, server, config, rows, expected, options))
            finally:
                server.terminate()
    print(json.dumps({"load_model_ms": median_ms(in_process)} | found))


if __name__ == "__main__":
    main()

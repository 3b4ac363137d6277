"""Times the prepare step beside the libraries that it stands on, and at ten times the size.

    python benchmarks/preparing.py [--rows 2000000] [--tenfold]

Each side runs in a process of its own, on all cores, and is timed after its imports.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import tokenizers

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS_IN_DOCUMENT = 400


def write_table(path: Path, rows: int) -> None:
    """An id, twelve numbers, four categories and a label."""
    random, size = np.random.default_rng(0), 100_000
    with path.open("wb") as file:
        for first in range(0, rows, size):
            numbers, kinds = random.normal(size=(12, size)), random.integers(50, size=(4, size))
            columns = {"id": np.arange(first, first + size)}
            columns |= {f"x{n}": values.round(5) for n, values in enumerate(numbers)}
            columns |= {f"c{n}": np.char.add("kind ", k.astype(str)) for n, k in enumerate(kinds)}
            columns["label"] = numbers[0] * numbers[1] + kinds[0] / 50 > 0.5
            options = pyarrow.csv.WriteOptions(include_header=not first)
            pyarrow.csv.write_csv(pa.table(columns), file, options)


def write_text(path: Path, rows: int) -> None:
    """Runs of words from Python's own library, which every machine has."""
    sources = sorted(Path(os.__file__).parent.glob("*.py"))
    words = [word for file in sources for word in file.read_text("utf-8").split()]
    with path.open("w") as file:
        for start in np.random.default_rng(0).integers(len(words) - WORDS_IN_DOCUMENT, size=rows):
            text = " ".join(words[start : start + WORDS_IN_DOCUMENT])
            file.write(json.dumps({"text": text}) + "\n")


def ours(source: Path, folder: Path) -> Callable[[], object]:
    from tpuflow.config.settings_file import settings_from
    from tpuflow.data.preparing import prepare_dataset
    from tpuflow.preflight.orders import main_order
    from tpuflow.preflight.resolution import resolve

    document = {"name": "timed", "storage": str(folder), "data": {"source": str(source)}}
    changes: dict[str, object] = {"model.name": "mlp"}
    if source.suffix == ".jsonl":
        changes = {
            "model.name": "decoder",
            "data.tokenizer": str(source.with_name("tokenizer.json")),
        }
        import jax  # noqa: F401, for the check of a decoder's settings imports it

        import tpuflow.models.decoder.model  # noqa: F401
    settings = settings_from(document, changes.items())
    return lambda: prepare_dataset(main_order(resolve(settings, "train", "timed")))


def theirs(source: Path, folder: Path) -> Callable[[], object]:
    if source.suffix == ".csv":
        target = folder / "rows.parquet"
        return lambda: pq.write_table(pyarrow.csv.read_csv(source), target, compression="zstd")
    texts = [json.loads(line)["text"] for line in source.open()]
    tokenizer = tokenizers.Tokenizer.from_file(str(source.with_name("tokenizer.json")))
    batches = (texts[start : start + 1000] for start in range(0, len(texts), 1000))
    return lambda: [[len(found.ids) for found in tokenizer.encode_batch_fast(b)] for b in batches]


def measure(side: str, source: Path) -> tuple[float, float]:
    """Return the seconds, and the peak of all its processes' memory in MB."""
    peak = 0
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, __file__, "--side", side, str(source), folder]
        with psutil.Popen(line, stdout=subprocess.PIPE) as child:
            while child.poll() is None:
                try:
                    family = [child, *child.children(recursive=True)]
                    peak = max(peak, sum(process.memory_info().rss for process in family))
                except psutil.NoSuchProcess:
                    continue
                time.sleep(0.2)
            return float(child.stdout.read()), peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tenfold", action="store_true")
    parser.add_argument("--side", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.side:
        work = {"ours": ours, "theirs": theirs}[given.side[0]](*map(Path, given.side[1:]))
        start = time.perf_counter()
        work()
        return print(time.perf_counter() - start)
    kinds = {"rows.csv": (write_table, given.rows), "text.jsonl": (write_text, given.rows // 100)}
    with tempfile.TemporaryDirectory() as folder:
        from huggingface_hub import hf_hub_download

        for name in ("tokenizer.json", "tokenizer_config.json"):
            hf_hub_download(TOKENIZER, name, local_dir=folder)
        for name, (write, rows) in kinds.items():
            write(source := Path(folder, name), rows)
            pairs = [
                (measure("ours", source), measure("theirs", source)) for _ in range(given.repeats)
            ]
            seconds, peak = map(statistics.median, zip(*(own for own, _ in pairs), strict=True))
            result = {"megabytes": source.stat().st_size // 10**6, "seconds": seconds, "peak": peak}
            result["ratios"] = [own[0] / other[0] for own, other in pairs]
            if given.tenfold:
                write(source, 10 * rows)
                more, higher = measure("ours", source)
                result |= {"tenfold time": more / seconds, "tenfold memory": higher / peak}
            print(json.dumps({name: result}), flush=True)


if __name__ == "__main__":
    main()

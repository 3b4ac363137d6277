"""How a run's predictions are distributed, from a sample of their files."""

import collections
import itertools
import json
import math
from typing import Any

import numpy as np
import pyarrow as pa

from tpuflow.core import parquet_file, storage

MAX_FILES, FILE_ROWS, BARS = 16, 2**14, 12
_COLUMN = "prediction"


def distribution(folder: str, has_classes: bool) -> list[tuple[str, float]]:
    """Return each class or range of numbers with its share. Text and vectors have none."""
    names = [name for name in storage.children(folder) if name.startswith("part-")]
    chosen = names[:: -(-len(names) // MAX_FILES) or 1]
    values = [
        it for name in chosen for it in _some_of(storage.join(folder, name)) if it is not None
    ]
    if has_classes and values and isinstance(values[0], str):
        common = collections.Counter(values).most_common(BARS)
        rest = len(values) - sum(count for _, count in common)
        counted = common + [("(the others)", rest)] * bool(rest)
        return [(name, count / len(values)) for name, count in counted]
    numbers = [it for it in values if isinstance(it, float | int) and math.isfinite(it)]
    if not numbers:
        return []
    counts, edges = np.histogram(numbers, BARS)
    ranges = (f"{low:.4g} to {high:.4g}" for low, high in itertools.pairwise(edges))
    return list(zip(ranges, (counts / len(numbers)).tolist(), strict=True))


def _some_of(uri: str) -> list[Any]:
    with storage.open_file(uri) as file:
        if uri.endswith(".jsonl"):
            values = (json.loads(line).get(_COLUMN) for line in itertools.islice(file, FILE_ROWS))
            return list(itertools.takewhile(lambda it: not isinstance(it, list | dict), values))
        parquet = parquet_file.opened(file)
        schema = parquet.schema_arrow
        if _COLUMN not in schema.names or pa.types.is_nested(schema.field(_COLUMN).type):
            return []
        column = parquet.read([_COLUMN], use_threads=False)[_COLUMN]
    return column[:: -(-len(column) // FILE_ROWS) or 1].to_pylist()

"""A sample of a split's named columns, in the order of time or else of the source."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tpuflow.core import columns
from tpuflow.core.layout import Layout
from tpuflow.core.mixing import permutation
from tpuflow.core.schema import CATEGORIES, ERROR, LABEL, NUMBERS, input_column
from tpuflow.core.spellings import plain_label
from tpuflow.data.blocks import Blocks
from tpuflow.data.splitting.key_files import keys_in
from tpuflow.runs.dataset import READERS, UNSPLIT, Dataset, Shard

MAX_BLOCKS, MAX_ROWS, MAX_VALUES = 64, 2**16, 2**22


class Columns(NamedTuple):
    numbers: dict[str, np.ndarray]  # NaN where missing
    categories: dict[str, pa.Array]
    times: np.ndarray | None = None
    label: str = ""


def sample_of(layout: Layout, dataset: Dataset, split: str) -> Columns:
    learnt, shards = dataset.preprocessing, dataset.splits.get(split, ())
    inputs = {n: c for n, c in learnt.row.inputs.items() if n in (NUMBERS, CATEGORIES) and c.names}
    has_label = split != UNSPLIT and bool(learnt.target or learnt.classes)
    if not shards or not (inputs or has_label):
        return Columns({}, {})
    blocks = [(shard, at) for shard in shards for at in range(-(-shard.rows // shard.block_rows))]
    # Evenly, so that the last is among them, where a grown source has its newest rows.
    places = np.unique(np.linspace(len(blocks) - 1, 0, MAX_BLOCKS).round().astype(int))
    chosen = [blocks[place] for place in places]
    width = 1 + sum(column.size for column in inputs.values())
    held = sum(min(shard.block_rows, shard.rows - at * shard.block_rows) for shard, at in chosen)
    share = min(1, max(1000, min(MAX_ROWS, MAX_VALUES // width)) / held)

    @functools.lru_cache(READERS)
    def times_in(shard: Shard) -> np.ndarray:
        if split == UNSPLIT or not dataset.splitting:
            return np.full(shard.rows, np.nan)
        return keys_in(layout, shard, split).time

    def read(shard: Shard, at: int) -> pa.Table:
        rows = Blocks(layout, [shard]).read(at, [LABEL, ERROR, *map(input_column, inputs)])
        rows = rows.append_column("time", [times_in(shard)[at * shard.block_rows :][: len(rows)]])
        rows = rows.take(np.sort(permutation(len(rows), at)[: 1 + int(share * len(rows))]))
        return rows.filter(rows[ERROR].is_null())

    with ThreadPoolExecutor(READERS) as pool:
        rows = pa.concat_tables(pool.map(read, *zip(*chosen, strict=True))).sort_by("time")
    if not len(rows):
        return Columns({}, {})
    numbers, categories = {}, {}
    if column := inputs.get(NUMBERS):
        matrix = columns.to_numpy(rows, NUMBERS, column).astype(np.float64)
        known = learnt.table.columns if learnt.table else {}
        for name, values in zip(column.names, matrix.T, strict=True):
            if name not in learnt.row.optional:  # which has a row for each user, unlike the log
                numbers[name] = values + (known[name].offset if name in known else 0)
    if column := inputs.get(CATEGORIES):
        categories = dict(zip(column.names, columns.categories(rows, CATEGORIES), strict=True))
    label = learnt.row.label or LABEL
    if has_label and learnt.target:
        targets = learnt.targets or [label]
        numbers |= zip(targets, columns.target_matrix(rows, len(targets)).T, strict=True)
    elif has_label:
        coded = rows[LABEL].combine_chunks().dictionary_encode()
        names = pa.array(map(plain_label, coded.dictionary.to_pylist()), pa.string())
        categories[label] = names.take(coded.indices)
    times = rows["time"].to_numpy()
    return Columns(numbers, categories, times if np.isfinite(times).all() else None, label)

"""The keys and splits of a part's rows, in the source's order, stored beside its shards."""

import io
import posixpath
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tpuflow.config.settings import SPLITS
from tpuflow.core import storage
from tpuflow.core.layout import Layout
from tpuflow.data.splitting.keys import Keys
from tpuflow.runs.dataset import Shard
from tpuflow.runs.reuse import Stamp

KEYS_FILE = "keys.parquet"


def write_keys(uri: str, placed: Sequence[tuple[Keys, np.ndarray]]) -> Stamp:
    columns = map(np.concatenate, zip(*((*keys, splits) for keys, splits in placed), strict=True))
    pq.write_table(
        pa.table(dict(zip((*Keys._fields, "split"), columns, strict=True))),
        content := io.BytesIO(),
        use_dictionary=False,
        write_statistics=False,
    )
    return Stamp.written(uri, content)


def read_keys(uri: str) -> tuple[Keys, np.ndarray]:
    table = pq.ParquetFile(pa.BufferReader(storage.read(uri))).read(use_threads=False)
    return Keys(*(table[name].to_numpy() for name in Keys._fields)), table["split"].to_numpy()


def keys_in(layout: Layout, shard: Shard, split: str) -> Keys:
    """Those of the source's rows that went into one of a part's shards."""
    keys, splits = read_keys(layout.shards(posixpath.dirname(shard.path), KEYS_FILE))
    return keys.take(splits == SPLITS.index(split))

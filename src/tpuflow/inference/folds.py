"""Divides test rows into folds, whose differences tell how certain a metric is."""

import numpy as np
import pyarrow as pa

from tpuflow.core.mixing import splitmix
from tpuflow.core.schema import CONTENT, ID, KEY, TEXT
from tpuflow.data import hashing
from tpuflow.models.contracts import LOT, Arrays
from tpuflow.runs.dataset import Dataset

FOLDS, FOLD = 32, "fold"


def lots(rows: pa.Table, dataset: Dataset) -> Arrays:
    """Each row's fold, which its copies and its group share. A packed row has one for each
    document, by its number there."""
    is_packed = bool(dataset.counts) and KEY in rows.column_names
    if KEY not in rows.column_names:  # in shards of 0.1.0
        units = hashing.of_values(rows[ID].combine_chunks())
    else:
        arrays = (rows[name].combine_chunks() for name in (KEY, CONTENT))
        keys, contents = ((array.flatten() if is_packed else array).to_numpy() for array in arrays)
        are_groups = bool(dataset.splitting and dataset.splitting.keys_are_groups)
        units = np.where((contents == 0) | are_groups, keys, contents)
    mixed = splitmix(units)
    folds = (mixed % FOLDS).astype(np.int8)
    if not (dataset.counts and dataset.splitting):
        return {FOLD: folds, LOT: ((mixed >> 40) / 2**24).astype(np.float32)}
    by_number = np.full((len(rows), dataset.preprocessing.row.inputs[TEXT].shape[-1] + 1), -1, "i1")
    if is_packed:
        counts = rows[KEY].combine_chunks().value_lengths().to_numpy()
        by_number[:, 1:][np.arange(by_number.shape[1] - 1) < counts[:, None]] = folds
    return {FOLD: by_number}

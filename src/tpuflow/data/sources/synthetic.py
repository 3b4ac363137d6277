"""Made-up tokens, for benchmarks. Each is 1 to 4 above the last, so a model has a rule to learn."""

import functools
import hashlib
import json
from collections.abc import Iterator

import numpy as np

from tpuflow.core.errors import InputError
from tpuflow.core.manifests import fingerprint
from tpuflow.core.schema import TEXT, Column, Schema
from tpuflow.data.sources.contract import Contents, Part, Request, Row
from tpuflow.data.splitting.keys import Key, hash_of
from tpuflow.runs.dataset import UNSPLIT

ROWS = {"train": 1024, "validation": 16, "test": 16}


def snapshot(request: Request) -> str:
    if not request.processor.packs or request.processor.row(request).inputs[TEXT].kind != "tokens":
        raise InputError(f"{request.key}: synthetic has only tokens, for the task language.")
    return fingerprint(request.location, ROWS)


def contents(request: Request, snapshot: str, wanted: Schema | None) -> Contents:
    request.refuse_file_settings(request.location)
    request.refuse_roles("names a column, and synthetic has none. Remove it.")
    row = wanted or request.processor.row(request)
    if row.inputs[TEXT].kind == "prompt":
        raise InputError(f"{request.key}: synthetic has no prompts. Set predict.output to score.")
    splits = {UNSPLIT: ROWS["test"]} if request.predicting else ROWS
    parts = [
        Part(snapshot, split, 0, functools.partial(_rows, split, count, row.inputs[TEXT]))
        for split, count in splits.items()
    ]
    return Contents(row, parts)


def _rows(split: str, count: int, column: Column) -> Iterator[Row]:
    """Full rows, of two documents each."""
    length = column.shape[-1]
    for index in range(count):
        # From a hash, because NumPy's generators may change between its versions.
        noise = hashlib.shake_128(f"{split} {index}".encode()).digest(length + 9)
        first, border = int.from_bytes(noise[:4]), 1 + int.from_bytes(noise[4:8]) % (length - 1)
        steps = 1 + np.frombuffer(noise[8:], np.uint8).astype(np.int64) % 4
        tokens = (first + np.cumsum(steps)) % column.vocabulary
        weights = np.ones((column.shape[0] - 3, length), np.float32).view(np.int32)
        planes = np.stack([tokens[:-1], tokens[1:], *weights, 1 + (np.arange(length) >= border)])
        yield Row(
            json.dumps([f"{split}:{2 * index}", f"{split}:{2 * index + 1}"]),
            None,
            inputs={TEXT: planes},
            split=split,
            members=[Key(key := hash_of(f"{split} {index} {n}".encode()), key) for n in (0, 1)],
            counts={"documents": 2, "tokens": length},
        )

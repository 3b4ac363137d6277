"""Prepared rows as a person can read them."""

import heapq
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from tpuflow.core import columns
from tpuflow.core.layout import Layout
from tpuflow.core.schema import BETWEEN, ID, LABEL, Column, Schema
from tpuflow.data.blocks import Blocks
from tpuflow.data.text.tokenizer import Tokenizer
from tpuflow.data.text.unpacking import Unpacked, unpacked
from tpuflow.runs.dataset import Shard

Shown = dict[str, Any]


def first_rows(
    layout: Layout,
    row: Schema,
    splits: Mapping[str, Sequence[Shard]],
    count: int,
    blocks_each: int = 0,
) -> list[Shown]:
    """In the order of their ids. `blocks_each` limits how much of each split is looked at."""
    tokenizer = Tokenizer(layout, row.tokenizer) if row.tokenizer else None

    def every() -> Iterator[tuple[list[Any], str, Any]]:
        for split, shards in splits.items():
            blocks = Blocks(layout, shards)
            for rows in map(blocks.read, range(len(blocks.sizes))[: blocks_each or None]):
                if row.is_packed:
                    yield from ((_order(it.id), split, it) for it in unpacked(rows, row))
                    continue
                ids = rows[ID].to_pylist()
                for at in heapq.nsmallest(count, range(len(ids)), key=lambda at: _order(ids[at])):
                    yield _order(ids[at]), split, rows.take([at])

    return [
        _document(found, split, tokenizer)
        if tokenizer and row.is_packed
        else _row(found, split, row, tokenizer)
        for _, split, found in heapq.nsmallest(count, every(), key=lambda it: it[0])
    ]


def _order(name: str) -> list[Any]:
    return [int(it) if at % 2 else it for at, it in enumerate(re.split(r"([0-9]{1,18})", name))]


def _document(found: Unpacked, split: str, tokenizer: Tokenizer) -> Shown:
    pieces = found.pieces(tokenizer)
    return {
        ID: found.id,
        "split": split,
        "tokens": len(found.tokens),
        "text": "".join(text for text, _ in pieces),
        "learnt": [text for text, weight in pieces if weight],
        "pieces": [{"text": text, "weight": float(f"{weight:.6g}")} for text, weight in pieces],
    }


def _row(rows: pa.Table, split: str, row: Schema, tokenizer: Tokenizer | None) -> Shown:
    label = rows[LABEL][0].as_py()
    shown = {ID: rows[ID][0].as_py(), "split": split, LABEL: label and label.replace(BETWEEN, ", ")}
    inputs = Shown()
    for name, column in row.inputs.items():
        if tokenizer and column.kind == "sentence":
            tokens, kinds = columns.to_numpy(rows, name, column)[0]
            shown |= {"text": tokenizer.spelled(tokens[kinds > 0].tolist()), "learnt": []}
        else:
            inputs |= _values(rows, name, column)
    return shown | {"inputs": inputs}


def _values(rows: pa.Table, name: str, column: Column) -> Shown:
    if column.kind == "categories":
        values = [each[0].as_py() for each in columns.categories(rows, name)]
    elif column.kind == "numbers" and len(column.names) == column.size:
        numbers = columns.to_numpy(rows, name, column).ravel()
        values = [float(f"{it:.7g}") if math.isfinite(it) else None for it in numbers]
    else:
        return {", ".join(column.names) or name: column.describe()}
    return dict(zip(column.names, values, strict=True))

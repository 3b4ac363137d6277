"""From a stream of documents to packed rows, each of one split."""

import dataclasses
from collections.abc import Iterable, Iterator

from tpuflow.components.prepare.formats.contract import BadRow
from tpuflow.components.prepare.sources.contract import Row
from tpuflow.components.prepare.splits import SplitRule
from tpuflow.components.prepare.text.documents import Document
from tpuflow.components.prepare.text.packing import Packer
from tpuflow.components.prepare.text.pieces import CUTTERS
from tpuflow.components.prepare.text.tokenizer import Tokenizer
from tpuflow.core.schema import TEXT, Schema

BATCH_CHARACTERS = 2**20  # tokenised together, on every core

Placed = tuple[str, Document]


def packed_rows(
    found: Iterable[Document | Row], rule: SplitRule, tokenizer: Tokenizer, row: Schema
) -> Iterator[Row]:
    """Rows among the documents hold errors, and pass through."""
    packers: dict[str, Packer] = {}

    def pack(batch: list[Placed]) -> Iterator[Row]:
        cuts = CUTTERS[row.inputs[TEXT].kind]([document for _, document in batch], tokenizer, row)
        for (split, document), cut in zip(batch, cuts, strict=True):
            if isinstance(cut, BadRow):
                yield Row(document.id, None, error=str(cut))
            else:
                yield from packers.setdefault(split, Packer(split, row)).add(document, cut)

    batch: list[Placed] = []
    size = 0
    for item in found:
        if isinstance(item, Row):
            yield item
            continue
        split = rule.split_of(item.identity)
        if batch and batch[-1][0] == split and _goes_on(batch[-1][1], item):
            earlier = batch.pop()[1]
            joined = dataclasses.replace(item, id=earlier.id, text=earlier.text + item.text)
            batch.append((split, joined))
        else:
            batch.append((split, item))
        size += len(item.text) + sum(len(message["content"]) for message in item.messages)
        if size >= BATCH_CHARACTERS:
            yield from pack(batch)
            batch, size = [], 0
    yield from pack(batch)
    for packer in packers.values():
        yield from packer.finish()


def _goes_on(earlier: Document, later: Document) -> bool:
    """Neighbouring passages of a file that fall in one split are one document again."""
    return earlier.is_cut_short and earlier.id.rpartition(":")[0] == later.id.rpartition(":")[0]

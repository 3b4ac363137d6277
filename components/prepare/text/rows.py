"""From a stream of documents to packed rows, each of one split."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from tpuflow.components.prepare.formats.contract import BadRow
from tpuflow.components.prepare.sources.contract import Row
from tpuflow.components.prepare.splits import SplitRule
from tpuflow.components.prepare.text.documents import Document
from tpuflow.components.prepare.text.packing import Packer
from tpuflow.components.prepare.text.pieces import CUTTERS, Pieces
from tpuflow.components.prepare.text.tokenizer import Tokenizer
from tpuflow.core.schema import TEXT, Schema

BATCH_CHARACTERS = 2**20  # tokenised together, on every core
BATCHES_AHEAD = 2

Placed = tuple[str, Document]


def packed_rows(
    found: Iterable[Document | Row], rule: SplitRule, tokenizer: Tokenizer, row: Schema
) -> Iterator[Row]:
    """Rows among the documents hold errors, and pass through."""
    packers: dict[str, Packer] = {}
    cutter = CUTTERS[row.inputs[TEXT].kind]

    def pack(batch: list[Placed], cuts: Iterable[Pieces | BadRow]) -> Iterator[Row]:
        for (split, document), cut in zip(batch, cuts, strict=True):
            if isinstance(cut, BadRow):
                yield Row(document.id, None, error=str(cut))
            else:
                if split not in packers:
                    packers[split] = Packer(split, row)
                yield from packers[split].add(document, cut)

    def cut(batch: list[Placed]) -> tuple[list[Placed], list[Pieces | BadRow]]:
        return batch, list(cutter([document for _, document in batch], tokenizer, row))

    # The tokenizer needs no GIL, so it works on one batch while others are read and packed.
    with ThreadPoolExecutor(1) as pool:
        ahead = collections.deque[Future[tuple[list[Placed], list[Pieces | BadRow]]]]()
        for item in _batches(found, rule):
            if isinstance(item, Row):
                yield item
                continue
            ahead.append(pool.submit(cut, item))
            if len(ahead) > BATCHES_AHEAD:
                yield from pack(*ahead.popleft().result())
        for pending in ahead:
            yield from pack(*pending.result())
    for packer in packers.values():
        yield from packer.finish()


def _batches(found: Iterable[Document | Row], rule: SplitRule) -> Iterator[list[Placed] | Row]:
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
            yield batch
            batch, size = [], 0
    yield batch


def _goes_on(earlier: Document, later: Document) -> bool:
    """Neighbouring passages of a file that fall in one split are one document again."""
    return earlier.is_cut_short and earlier.id.rpartition(":")[0] == later.id.rpartition(":")[0]

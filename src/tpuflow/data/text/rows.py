"""From a stream of documents to packed rows, each of one split."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tpuflow.core.schema import TEXT, Schema
from tpuflow.data.formats.contract import BadRow
from tpuflow.data.sources.contract import Facts, Row, join_facts
from tpuflow.data.splitting.keys import Keys, Place
from tpuflow.data.text.chat_tokenizer import ChatTokenizer
from tpuflow.data.text.documents import Document
from tpuflow.data.text.lengths import needs
from tpuflow.data.text.packing import Packer
from tpuflow.data.text.pieces import Cutter, Pieces, TooLong

BATCH_CHARACTERS = 2**20  # tokenised together, on every core
BATCHES_AHEAD = 3

PLACED_AT_ONCE = 256
WEIGHTED = "(weighted)"  # the fact that some documents or turns have a weight other than 0 and 1

Placed = tuple[str, Document]


def packed_rows(
    found: Iterable[Document | Row],
    cutter: Cutter,
    place: Place,
    tokenizer: ChatTokenizer,
    row: Schema,
    facts: Facts,
) -> Iterator[Row]:
    """Rows among the documents pass through. `facts` learns how long rows would have to be."""
    packers: dict[str, Packer] = {}

    def pack(batch: list[Placed], cuts: Iterable[Pieces | BadRow]) -> Iterator[Row]:
        for (split, document), cut in zip(batch, cuts, strict=True):
            if isinstance(cut, TooLong) or (isinstance(cut, Pieces) and cut.is_truncated):
                for name, tokens in cut.lengths.items():
                    join_facts(facts, needs(name, tokens))
            if document.is_weighted and row.inputs[TEXT].kind != "tokens":
                cut = BadRow("it has a weight other than 0 and 1, which only a decoder honours")
            elif document.is_weighted:
                facts[WEIGHTED] = {}
            if isinstance(cut, BadRow):
                yield Row(document.id, None, error=str(cut))
            else:
                if split not in packers:
                    packers[split] = Packer(split, row)
                yield from packers[split].add(document, cut)

    def cut(batch: list[Placed]) -> tuple[list[Placed], list[Pieces | BadRow]]:
        return batch, list(cutter([document for _, document in batch], tokenizer, row))

    # The tokenizer needs no GIL. With two threads, it has a batch while the last one is being cut.
    with ThreadPoolExecutor(2) as pool:
        ahead = collections.deque[Future[tuple[list[Placed], list[Pieces | BadRow]]]]()
        for item in _batches(_placed(found, place)):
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


def _placed(found: Iterable[Document | Row], place: Place) -> Iterator[tuple[str | None, Any]]:
    items = iter(found)
    while some := list(itertools.islice(items, PLACED_AT_ONCE)):
        yield from ((None, item) for item in some if isinstance(item, Row))
        documents = [item for item in some if isinstance(item, Document)]
        keys, splits = place(Keys.of(document.key for document in documents))
        for document, key, split in zip(documents, keys.each(), splits, strict=True):
            is_changed = key[:2] != document.key[:2]
            yield split, dataclasses.replace(document, key=key) if is_changed else document


def _batches(placed: Iterable[tuple[str | None, Any]]) -> Iterator[list[Placed] | Row]:
    batch: list[Placed] = []
    size, before = 0, None
    for split, item in placed:
        if isinstance(item, Row):
            yield item
            continue
        is_next, before = split == before, split
        if not split:
            continue
        if batch and is_next and _goes_on(batch[-1][1], item):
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

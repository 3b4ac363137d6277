"""Texts between their opening and closing tokens, in which some are to be masked."""

from collections.abc import Iterator, Sequence

import numpy as np

from tpuflow.core.schema import NO_TARGET, TEXT, Schema
from tpuflow.data.formats.contract import BadRow
from tpuflow.data.processors.packed import Packed
from tpuflow.data.sources.contract import Request
from tpuflow.data.text.documents import Document
from tpuflow.data.text.lengths import length_for
from tpuflow.data.text.pieces import Pieces, room_in
from tpuflow.data.text.tokenizer import Tokenizer


class Passages(Packed):
    def row(self, request: Request) -> Schema:
        tokenizer = Tokenizer(request.layout, request.tokenizer)
        return Schema(inputs={TEXT: tokenizer.maskable_column(length_for(request))})

    def cut(
        self, batch: Sequence[Document], tokenizer: Tokenizer, row: Schema
    ) -> Iterator[Pieces | BadRow]:
        texts = [d.text or "\n\n".join(message["content"] for message in d.messages) for d in batch]
        for before, body, after in tokenizer.framed(texts):
            room = room_in(row.length, len(before) + len(after), "length")
            cuts = np.array_split(body, -(-len(body) // room)) if len(body) else []
            edges = [NO_TARGET] * len(before), [NO_TARGET] * len(after)
            planes = [
                np.concatenate([[before, edges[0]], [c, c], [after, edges[1]]], 1) for c in cuts
            ]
            yield Pieces([{TEXT: each} for each in planes]) if cuts else BadRow("it has no token")

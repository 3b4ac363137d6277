"""A text to read and one to write, for a model with an encoder and a decoder."""

from collections.abc import Iterator, Sequence

import numpy as np

from tpuflow.core.schema import TARGET, TEXT, Schema
from tpuflow.data.formats.contract import BadRow
from tpuflow.data.processors.packed import Packed
from tpuflow.data.sources.contract import Request
from tpuflow.data.text.documents import Document
from tpuflow.data.text.lengths import grown, length_for
from tpuflow.data.text.pieces import Pieces, room_in
from tpuflow.data.text.tokenizer import Tokenizer, source_of

TARGET_LENGTH, MAX_TARGET_LENGTH = 128, 2048


class Pairs(Packed):
    settings, longest = (*Packed.settings, "target_length"), 2048

    def row(self, request: Request) -> Schema:
        tokenizer = Tokenizer(request.layout, request.tokenizer)
        usual = min(request.data.length or self.length, TARGET_LENGTH)
        written = request.data.target_length or grown(request, TARGET, usual, MAX_TARGET_LENGTH)
        lengths = {TEXT: length_for(request), TARGET: written}
        return Schema(inputs={n: tokenizer.column("sequences", 2, it) for n, it in lengths.items()})

    def cut(
        self, batch: Sequence[Document], tokenizer: Tokenizer, row: Schema
    ) -> Iterator[Pieces | BadRow]:
        pairs = [document for document in batch if document.messages]
        sources = iter(tokenizer.framed([source_of(document) for document in pairs]))
        targets = iter(tokenizer.framed([document.messages[-1]["content"] for document in pairs]))
        for document in batch:
            if not document.messages:
                yield BadRow(
                    "it has no response to learn (name the fields in data.text and data.label)"
                )
                continue
            (before, source, after), (_, target, end) = next(sources), next(targets)
            *_, last = messages = document.messages
            is_plain = all(message.keys() <= {"role", "content", "name"} for message in messages)
            if document.options or not is_plain or len(messages) - 1 in document.unlearnt:
                yield BadRow(
                    "it has tools, reasoning or an unlearnt response, which t5 cannot read"
                )
                continue
            if last["role"] != "assistant":
                yield BadRow("its last message is no response")
                continue
            read = room_in(row.inputs[TEXT].shape[1], len(before) + len(after), "length")
            written = room_in(row.inputs[TARGET].shape[1], len(end), "target_length")
            # A target that is cut short does not end, or the model would learn to break off.
            piece = {
                TEXT: [*before, *source[:read], *after],
                TARGET: [*target, *end][: written + len(end)],
            }
            is_cut = len(source) > read or len(target) > written
            needed = {TEXT: len(before) + len(source) + len(after), TARGET: len(target) + len(end)}
            yield Pieces(
                [{name: np.array([tokens]) for name, tokens in piece.items()}], is_cut, needed
            )

"""Texts and chats, in which each token is told from those before it."""

from collections.abc import Iterator, Sequence

import numpy as np

from tpuflow.core.schema import NO_TARGET, TEXT, Schema
from tpuflow.data.formats.contract import BadRow
from tpuflow.data.processors.packed import Packed
from tpuflow.data.sources.contract import Request
from tpuflow.data.text.chat_tokenizer import ChatTokenizer
from tpuflow.data.text.documents import Document
from tpuflow.data.text.lengths import length_for
from tpuflow.data.text.pieces import Pieces, TooLong
from tpuflow.data.text.rows import WEIGHTED
from tpuflow.data.text.tokenizer import Tokens


class Documents(Packed):
    settings = (*Packed.settings, "chat_template", "chat_template_kwargs", "turns")
    length, longest, asks = 1024, 8192, "prompt"

    def row(self, request: Request) -> Schema:
        tokenizer = ChatTokenizer(request.layout, request.tokenizer)
        planes = 4 if WEIGHTED in (request.facts or {}) else 3
        return Schema(inputs={TEXT: tokenizer.column("tokens", planes, length_for(request))})

    def cut(
        self, batch: Sequence[Document], tokenizer: ChatTokenizer, row: Schema
    ) -> Iterator[Pieces | BadRow]:
        texts = iter(tokenizer.texts([document for document in batch if document.text]))
        length, planes = row.length, row.inputs[TEXT].shape[0]
        for document in batch:
            try:
                tokens = next(texts) if document.text else tokenizer.dialogue(document)
                yield of_next_tokens(document, tokens, length, planes)
            except BadRow as error:
                yield error


def of_next_tokens(document: Document, tokens: Tokens, length: int, count: int) -> Pieces:
    """Long text goes on in further rows. A response makes no sense there, so it is cut off."""
    bits = tokens.weights[1:].view(np.int32)
    planes = np.array([tokens.ids[:-1], tokens.ids[1:], bits][: count - 1])
    learnt, needed = bits != 0, {TEXT: planes.shape[1]}
    planes[1, ~learnt] = NO_TARGET
    if not learnt.any():
        raise BadRow("it has no token to learn")
    if not document.messages:
        pieces = [{TEXT: planes[:, at : at + length]} for at in range(0, planes.shape[1], length)]
        return Pieces(pieces, False, needed, tokens.straddles)
    if (first := learnt.argmax()) >= length:
        raise TooLong(f"its prompt takes {first:,} tokens, so raise data.length", needed)
    return Pieces(
        [{TEXT: planes[:, :length]}], bool(learnt[length:].any()), needed, tokens.straddles
    )

"""Cuts a document into the pieces that rows pack. Each form of text has its own way."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tpuflow.core.errors import InputError
from tpuflow.core.schema import NO_TARGET, TARGET, TEXT, Schema
from tpuflow.data.formats.contract import BadRow
from tpuflow.data.text.documents import Document
from tpuflow.data.text.tokenizer import Tokenizer, Tokens, source_of

Piece = dict[str, np.ndarray]  # for each input, all planes but the last


class Pieces(NamedTuple):
    pieces: list[Piece]
    is_truncated: bool = False
    lengths: Mapping[str, int] = {}  # that it would need, by input
    straddles: bool = False  # whether one token holds the prompt's last space and more


class TooLong(BadRow):
    def __init__(self, why: str, lengths: Mapping[str, int]) -> None:
        super().__init__(why)
        self.lengths = lengths


def of_next_tokens(document: Document, tokens: Tokens, length: int) -> Pieces:
    """Long text goes on in further rows. A response makes no sense there, so it is cut off."""
    planes = np.stack([tokens.ids[:-1], np.where(tokens.learnt, tokens.ids, NO_TARGET)[1:]])
    learnt = np.flatnonzero(planes[1] != NO_TARGET)
    kept = learnt[learnt < length] if document.messages else learnt
    needed = {TEXT: planes.shape[1]}
    if not len(learnt):
        raise BadRow("it has no token to learn")
    if not len(kept):
        raise TooLong(f"its prompt takes {learnt[0]:,} tokens, so raise data.length", needed)
    planes = planes[:, :length] if document.messages else planes
    pieces = [{TEXT: planes[:, at : at + length]} for at in range(0, planes.shape[1], length)]
    return Pieces(pieces, len(kept) < len(learnt), needed, tokens.straddles)


def _continued(
    batch: Sequence[Document], tokenizer: Tokenizer, row: Schema
) -> Iterator[Pieces | BadRow]:
    texts = iter(tokenizer.texts([document for document in batch if document.text]))
    for document in batch:
        try:
            tokens = next(texts) if document.text else tokenizer.dialogue(document)
            yield of_next_tokens(document, tokens, row.length)
        except BadRow as error:
            yield error


def _maskable(
    batch: Sequence[Document], tokenizer: Tokenizer, row: Schema
) -> Iterator[Pieces | BadRow]:
    texts = [d.text or "\n\n".join(message["content"] for message in d.messages) for d in batch]
    for before, body, after in tokenizer.framed(texts):
        room = _room(row.length, len(before) + len(after), "length")
        cuts = np.array_split(body, -(-len(body) // room)) if len(body) else []
        edges = [NO_TARGET] * len(before), [NO_TARGET] * len(after)
        planes = [np.concatenate([[before, edges[0]], [c, c], [after, edges[1]]], 1) for c in cuts]
        yield Pieces([{TEXT: each} for each in planes]) if cuts else BadRow("it has no token")


def _paired(
    batch: Sequence[Document], tokenizer: Tokenizer, row: Schema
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
            yield BadRow("it has tools, reasoning or an unlearnt response, which t5 cannot read")
            continue
        if last["role"] != "assistant":
            yield BadRow("its last message is no response")
            continue
        read = _room(row.inputs[TEXT].shape[1], len(before) + len(after), "length")
        written = _room(row.inputs[TARGET].shape[1], len(end), "target_length")
        # A target that is cut short does not end, or the model would learn to break off.
        piece = {
            TEXT: [*before, *source[:read], *after],
            TARGET: [*target, *end][: written + len(end)],
        }
        is_cut = len(source) > read or len(target) > written
        needed = {TEXT: len(before) + len(source) + len(after), TARGET: len(target) + len(end)}
        yield Pieces([{name: np.array([tokens]) for name, tokens in piece.items()}], is_cut, needed)


def _room(length: int, frame: int, key: str) -> int:
    if length <= frame:
        raise InputError(
            f"data.{key}: {length} leaves no room beside the special tokens. Raise it."
        )
    return length - frame


# By the kind of the row's text.
CUTTERS: dict[str, Callable[[Sequence[Document], Tokenizer, Schema], Iterator[Pieces | BadRow]]] = {
    "tokens": _continued,
    "maskable": _maskable,
    "sequences": _paired,
}

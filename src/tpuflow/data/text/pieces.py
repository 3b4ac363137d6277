"""The pieces that a document is cut into, and that rows pack."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tpuflow.core.errors import InputError
from tpuflow.core.schema import Schema
from tpuflow.data.formats.contract import BadRow
from tpuflow.data.text.chat_tokenizer import ChatTokenizer
from tpuflow.data.text.documents import Document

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


def room_in(length: int, frame: int, key: str) -> int:
    if length <= frame:
        raise InputError(
            f"data.{key}: {length} leaves no room beside the special tokens. Raise it."
        )
    return length - frame


Cutter = Callable[[Sequence[Document], ChatTokenizer, Schema], Iterator[Pieces | BadRow]]

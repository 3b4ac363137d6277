"""Turns texts into tokens, and back."""

import functools
import json
import re
from collections.abc import Sequence
from typing import NamedTuple, Self, cast

import numpy as np
import tokenizers

from tpuflow.config.locations import BYTES
from tpuflow.core import storage
from tpuflow.core.json_file import read_object
from tpuflow.core.layout import Layout
from tpuflow.core.schema import Column, Kind
from tpuflow.data.text.documents import Document
from tpuflow.data.text.messages import Message
from tpuflow.data.text.tokenizer_files import (
    BEGIN,
    CONFIG_FILE,
    END,
    GENERATION_FILE,
    TOKENIZER_FILE,
)

_LOOSE_SPACE = re.compile(r" (?=[.?!,]|n't|'(?:m|s|ve|re| ))|(?<= ') ")  # as `transformers` has it
_MARKUP = re.compile(r"<[|\uff5c].*[|\uff5c]>|<\w*(end|eo[st])\w*>")
USUAL_MASKS = ("[MASK]", "<mask>")


class Tokens(NamedTuple):
    ids: np.ndarray
    weights: np.ndarray  # of each one's loss, or 0
    straddles: bool = False  # whether one token holds the prompt's last space and more


@functools.lru_cache(4)
def _parsed(content: bytes, cut_at: int = 0, cuts_left: bool = False) -> tokenizers.Tokenizer:
    """Parsing takes up to a second. The result is never changed, so threads may share it."""
    parsed = tokenizers.Tokenizer.from_buffer(content)
    parsed.no_padding()
    if cut_at:
        parsed.enable_truncation(cut_at, direction="left" if cuts_left else "right")
    else:
        parsed.no_truncation()
    return parsed


class Tokenizer:
    def __init__(self, layout: Layout, name: str, folder: str = "") -> None:
        self._name, folder = name, folder or layout.tokenizer(name)
        self._config = json.loads(storage.read(storage.join(folder, CONFIG_FILE)))
        self.content = storage.read(storage.join(folder, TOKENIZER_FILE))
        self._inner = _parsed(self.content)
        self._generation = read_object("data.tokenizer", storage.join(folder, GENERATION_FILE))
        self._end = cast(int, self._inner.token_to_id(self._config["eos_token"]))
        added = self._inner.get_added_tokens_decoder()
        # Some tokenizers do not mark a token such as <|im_end|> as special.
        self._special = {self._end}
        self._special |= {
            n for n, it in added.items() if it.special or _MARKUP.fullmatch(it.content)
        }
        probe = self._inner.encode("A")
        self._begin = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None

    @classmethod
    def in_folder(cls, folder: str) -> Self:
        return cls(Layout(""), "", folder)

    def column(self, kind: Kind, planes: int, length: int) -> Column:
        vocabulary = max(self._inner.get_vocab().values()) + 1
        is_cut = kind in ("sentence", "maskable")
        return Column(
            kind=kind,
            shape=(planes, length),
            tokenizer=self._name,
            vocabulary=vocabulary,
            cuts_left=is_cut and self._config.get("truncation_side") == "left",
        )

    def maskable_column(self, length: int) -> Column:
        """A tokenizer that has no mask gets one, after its last token."""
        column = self.column("maskable", 3, length)
        names = filter(None, (self._config.get("mask_token"), *USUAL_MASKS))
        known = (token for token in map(self._inner.token_to_id, names) if token is not None)
        mask = next(known, column.vocabulary)
        return column.model_copy(
            update={"mask_token": mask, "vocabulary": max(column.vocabulary, mask + 1)}
        )

    def framed(self, texts: Sequence[str]) -> list[tuple[list[int], np.ndarray, list[int]]]:
        """Return each text's own tokens, between those that open and close it."""
        probe = self._inner.encode("A")
        places = np.flatnonzero(np.array(probe.special_tokens_mask) == 0)
        before, after = probe.ids[: places[0]], probe.ids[places[-1] + 1 :] or [self._end]
        if isinstance(self._inner.model, tokenizers.models.Unigram):  # as SentencePiece does
            texts = [text.strip() for text in texts]
        encoded = self._inner.encode_batch_fast(list(texts), add_special_tokens=False)
        framed = []
        for ids in (found.ids for found in encoded):  # which may spell those out already
            first = len(before) * (ids[: len(before)] == before)
            last = len(ids) - len(after) * (ids[first:][-len(after) :] == after)
            framed.append((before, np.array(ids[first:last], np.int32), after))
        return framed

    def sentences(
        self, texts: Sequence[Sequence[str]], length: int, cuts_left: bool = False
    ) -> tuple[np.ndarray, list[int]]:
        """Return a `sentence` for each text or pair, and its whole length. The longer of a pair is
        cut first."""
        given = [pair[0] if len(pair) == 1 else tuple(pair) for pair in texts]
        encoded = self._inner.encode_batch_fast(given)
        lengths = list(map(len, encoded))
        long = [at for at, tokens in enumerate(lengths) if tokens > length]
        texts_to_cut = [given[at] for at in long]
        cut = (
            _parsed(self.content, length, cuts_left).encode_batch_fast(texts_to_cut) if long else []
        )
        for at, found in zip(long, cut, strict=True):
            encoded[at] = found
        rows = np.zeros((len(texts), 2, length), np.int32)
        for row, found in zip(rows, encoded, strict=True):
            row[:, : len(found.ids)] = found.ids[:length], np.add(found.type_ids[:length], 1)
        return rows, lengths

    def texts(self, documents: Sequence[Document]) -> list[Tokens]:
        texts = [document.text for document in documents]
        if self._name == BYTES and not any(BEGIN in text or END in text for text in texts):
            # A hundred times as fast as through the library
            encoded = [
                np.append(np.int32(256), np.frombuffer(text.encode(), np.uint8)) for text in texts
            ]
        else:
            found = self._inner.encode_batch_fast(texts)
            encoded = [np.fromiter(it.ids, np.int32, len(it)) for it in found]
        results = []
        for document, ids in zip(documents, map(self._begun_once, encoded), strict=True):
            is_open = not document.is_cut_short and ids[-1:].tolist() != [self._end]
            ids = np.concatenate([ids, [self._end]] if is_open else [ids], dtype=np.int32)
            results.append(Tokens(ids, np.full(len(ids), document.weight, np.float32)))
        return results

    def passage(self, document: Document, length: int = 0, cuts_left: bool = False) -> list[int]:
        """The tokens of a whole text, or of all before a response, cut at `length` if given."""
        [(before, body, after)] = self.framed([document.text or source_of(document)])
        if length:
            room = length - len(before) - len(after)
            body = body[max(0, len(body) - room) :] if cuts_left else body[:room]
        return [*before, *body.tolist(), *after] if len(body) else []

    def text_of(self, tokens: Sequence[int], before: Sequence[int]) -> str:
        """Whether a first token starts with a space can depend on those `before` it."""
        start, whole = (self._inner.decode([*before, *rest]) for rest in ((), tokens))
        text = whole.removeprefix(start) if whole.startswith(start) else self._inner.decode(tokens)
        is_exact = isinstance(self._inner.model, tokenizers.models.BPE)
        if self._config.get("clean_up_tokenization_spaces") and not is_exact:
            return _LOOSE_SPACE.sub("", text)
        return text

    def spelled(self, tokens: Sequence[int]) -> str:
        """With the special tokens."""
        return self._inner.decode(list(tokens), skip_special_tokens=False)

    def spelled_within(self, token: int) -> str:
        """With the space before it, which some tokenizers drop at the start of a text."""
        before = self._inner.encode("A", add_special_tokens=False).ids
        return self.spelled([*before, token]).removeprefix(self.spelled(before))

    def special_tokens(self, texts: Sequence[str]) -> set[int]:
        """Those that some of these texts are the names of."""
        return self._special.intersection(map(self._inner.token_to_id, texts))

    def name_of(self, token: int) -> str:
        return self._inner.id_to_token(token) or str(token)

    def _begun_once(self, ids: np.ndarray) -> np.ndarray:
        """A text may already spell out the token that the tokenizer puts before it."""
        return ids[1:] if len(ids) > 1 and ids[0] == ids[1] == self._begin else ids


def source_of(document: Document) -> str:
    answered = document.messages[-1]["role"] == "assistant"
    return joined(document.messages[: len(document.messages) - answered], "")


def joined(messages: Sequence[Message], joint: str) -> str:
    return "\n\n".join(message["content"] for message in messages) + joint

"""Turns documents into tokens, and marks those that are to be learnt."""

import functools
import json
import re
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import tokenizers

from tpuflow.components.prepare.text.chat import Chat, Span
from tpuflow.components.prepare.text.documents import Document, Message
from tpuflow.components.prepare.text.tokenizer_files import (
    CONFIG_FILE,
    GENERATION_FILE,
    TOKENIZER_FILE,
)
from tpuflow.core import storage
from tpuflow.core.json_file import read_object
from tpuflow.core.layout import Layout
from tpuflow.core.locations import BYTES
from tpuflow.core.schema import Column, Kind

_LOOSE_SPACE = re.compile(r" (?=[.?!,]|n't|'(?:m|s|ve|re| ))|(?<= ') ")  # as `transformers` has it
USUAL_MASKS = ("[MASK]", "<mask>")


class Tokens(NamedTuple):
    ids: np.ndarray
    learnt: np.ndarray


class Tokenizer:
    def __init__(self, layout: Layout, name: str) -> None:
        self._name = name
        self._config = json.loads(storage.read(layout.tokenizer(name, CONFIG_FILE)))
        self._inner = tokenizers.Tokenizer.from_buffer(
            storage.read(layout.tokenizer(name, TOKENIZER_FILE))
        )
        self._generation = read_object("data.tokenizer", layout.tokenizer(name, GENERATION_FILE))
        self._inner.no_truncation()
        self._inner.no_padding()
        self._end = cast(int, self._inner.token_to_id(self._config["eos_token"]))
        added = self._inner.get_added_tokens_decoder()
        self._special = {self._end, *(number for number in added if added[number].special)}

    def column(self, kind: Kind, planes: int, length: int) -> Column:
        vocabulary = max(self._inner.get_vocab().values()) + 1
        return Column(
            kind=kind, shape=(planes, length), tokenizer=self._name, vocabulary=vocabulary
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
        own = np.flatnonzero(np.array(probe.special_tokens_mask) == 0)
        before, after = probe.ids[: own[0]], probe.ids[own[-1] + 1 :] or [self._end]
        if isinstance(self._inner.model, tokenizers.models.Unigram):  # as SentencePiece does
            texts = [text.strip() for text in texts]
        encoded = self._inner.encode_batch_fast(list(texts), add_special_tokens=False)
        return [(before, np.array(found.ids, np.int32), after) for found in encoded]

    def sentences(self, texts: Sequence[Sequence[str]], length: int) -> np.ndarray:
        """Return a `sentence` for each text or pair. The longer of a pair is cut first."""
        self._inner.enable_truncation(length)
        try:
            encoded = self._inner.encode_batch([t[0] if len(t) == 1 else tuple(t) for t in texts])
        finally:
            self._inner.no_truncation()
        rows = np.zeros((len(texts), 2, length), np.int32)
        for row, found in zip(rows, encoded, strict=True):
            row[:, : len(found.ids)] = found.ids[:length], np.add(found.type_ids[:length], 1)
        return rows

    def texts(self, documents: Sequence[Document]) -> list[Tokens]:
        texts = [document.text for document in documents]
        if self._name == BYTES:  # a hundred times as fast as through the library
            encoded = [np.append(256, np.frombuffer(text.encode(), np.uint8)) for text in texts]
        else:
            encoded = [np.array(it.ids, np.int32) for it in self._inner.encode_batch_fast(texts)]
        results = []
        for document, ids in zip(documents, encoded, strict=True):
            if not document.is_cut_short and self._end not in ids[-1:]:
                ids = np.append(ids, self._end)
            results.append(Tokens(ids.astype(np.int32), np.ones(len(ids), bool)))
        return results

    def dialogue(self, document: Document) -> Tokens:
        if document.joint is not None and not self._config.get("chat_template"):
            return self._pair(document)
        text, spans = self._chat.write(document.messages)
        found = self._inner.encode(text, add_special_tokens=False)
        learnt = self._within(text, found.ids, found.offsets, spans)
        return Tokens(np.array(found.ids, np.int32), learnt)

    def _pair(self, document: Document) -> Tokens:
        """Apart, so that no token spans both: when the model is used, it gets the prompt alone."""
        prompt = self._opening(_joined(document.messages[:-1], document.joint or ""))
        answer = document.messages[-1]["content"]
        response = self._inner.encode(answer, add_special_tokens=False).ids
        ids = prompt + response + [self._end] * (response[-1:] != [self._end])
        return Tokens(np.array(ids, np.int32), np.arange(len(ids)) >= len(prompt))

    def prompt(self, document: Document) -> list[int]:
        """The tokens that, in training, come before the response."""
        if document.text:
            return self._opening(document.text)
        if document.joint is not None and not self._config.get("chat_template"):
            return self._opening(_joined(document.messages, document.joint))
        return self._inner.encode(
            self._chat.prompt(document.messages), add_special_tokens=False
        ).ids

    def passage(self, document: Document) -> list[int]:
        """The tokens of a whole text, or of all that comes before a response."""
        [(before, own, after)] = self.framed([document.text or source_of(document)])
        return [*before, *own.tolist(), *after] if len(own) else []

    def text_of(self, tokens: Sequence[int], before: Sequence[int]) -> str:
        """Whether a first token starts with a space can depend on those `before` it."""
        start, whole = (self._inner.decode([*before, *rest]) for rest in ((), tokens))
        text = whole.removeprefix(start) if whole.startswith(start) else self._inner.decode(tokens)
        is_exact = isinstance(self._inner.model, tokenizers.models.BPE)
        if self._config.get("clean_up_tokenization_spaces") and not is_exact:
            return _LOOSE_SPACE.sub("", text)
        return text

    def end_tokens(self, stops: Sequence[str]) -> list[int]:
        """The model's own, and those of `stops` that are one token."""
        own = self._generation.get("eos_token_id")
        spelled = [self._inner.encode(stop, add_special_tokens=False).ids for stop in stops]
        ends = [self._end, *(own if isinstance(own, list) else [own])]
        ends += [ids[0] for ids in spelled if len(ids) == 1]
        return sorted({end for end in ends if isinstance(end, int)})

    def _opening(self, text: str) -> list[int]:
        ids = self._inner.encode(text).ids
        return ids[: len(ids) - (ids[-1:] == [self._end])]

    @functools.cached_property
    def _chat(self) -> Chat:
        return Chat(self._config)

    def _within(
        self, text: str, ids: list[int], offsets: list[Span], spans: list[Span]
    ) -> np.ndarray:
        """Mark the tokens of each span, and the one that ends its turn, so the model can stop."""
        starts, stops = np.array(offsets).reshape(-1, 2).T
        learnt = np.zeros(len(ids), bool)
        for start, stop in spans:
            for after in np.flatnonzero(starts >= stop):
                if ids[after] in self._special:
                    stop = stops[after]
                    break
                if text[starts[after] : stops[after]].strip():
                    break
            learnt |= (stops > start) & (starts < stop)
        return learnt


def source_of(document: Document) -> str:
    answered = document.messages[-1]["role"] == "assistant"
    return _joined(document.messages[: len(document.messages) - answered], "")


def _joined(messages: Sequence[Message], joint: str) -> str:
    return "\n\n".join(message["content"] for message in messages) + joint

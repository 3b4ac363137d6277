"""Turns documents into tokens, and marks those that are to be learnt."""

import contextlib
import functools
import json
import re
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import tokenizers

from tpuflow.config.locations import BYTES
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.json_file import read_object
from tpuflow.core.layout import Layout
from tpuflow.core.schema import Column, Kind, Preprocessing
from tpuflow.data.formats.contract import BadRow
from tpuflow.data.splitting.keys import Key
from tpuflow.data.text.chat import Chat, Turn
from tpuflow.data.text.documents import Document
from tpuflow.data.text.messages import REASONING, Message
from tpuflow.data.text.templates import Span
from tpuflow.data.text.tokenizer_files import (
    BEGIN,
    CONFIG_FILE,
    END,
    GENERATION_FILE,
    TOKENIZER_FILE,
)
from tpuflow.models.answer_metrics import Said

_LOOSE_SPACE = re.compile(r" (?=[.?!,]|n't|'(?:m|s|ve|re| ))|(?<= ') ")  # as `transformers` has it
_MARKUP = re.compile(r"<[|\uff5c].*[|\uff5c]>|<\w*(end|eo[st])\w*>")
_REASONING_END = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final<\|message\|>")
# Turns to try a chat template with.
_TOOL, _ANSWER = "probed_tool", {"role": "assistant", "content": "A"}
_FUNCTION = {"id": "a" * 9, "type": "function", "function": {"name": _TOOL, "arguments": {}}}
_CALL = {"role": "assistant", "content": "", "tool_calls": [_FUNCTION]}
USUAL_MASKS = ("[MASK]", "<mask>")


class Tokens(NamedTuple):
    ids: np.ndarray
    weights: np.ndarray  # of each one's loss, or 0
    straddles: bool = False  # whether one token holds the prompt's last space and more


@functools.lru_cache(4)
def _parsed(content: bytes, cut_at: int = 0) -> tokenizers.Tokenizer:
    """Parsing takes up to a second. The result is never changed, so threads may share it."""
    parsed = tokenizers.Tokenizer.from_buffer(content)
    parsed.no_padding()
    if cut_at:
        parsed.enable_truncation(cut_at)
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
    def in_folder(cls, folder: str) -> "Tokenizer":
        return cls(Layout(""), "", folder)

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
        self, texts: Sequence[Sequence[str]], length: int
    ) -> tuple[np.ndarray, list[int]]:
        """Return a `sentence` for each text or pair, and its whole length. The longer of a pair is
        cut first."""
        given = [pair[0] if len(pair) == 1 else tuple(pair) for pair in texts]
        encoded = self._inner.encode_batch_fast(given)
        lengths = list(map(len, encoded))
        long = [at for at, tokens in enumerate(lengths) if tokens > length]
        texts_to_cut = [given[at] for at in long]
        cut = _parsed(self.content, length).encode_batch_fast(texts_to_cut) if long else []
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

    def dialogue(self, document: Document) -> Tokens:
        if document.joint is not None and not self.has_template:
            return self._pair(document)
        if not self.turn_ends:
            raise InputError(
                "data.tokenizer: its chat template ends no answer with a special token, so the "
                "tuned model could never stop. End the assistant's turns with {{ eos_token }}."
            )
        text, turns = self._chat.write(document)
        found = self._inner.encode(text, add_special_tokens=False)
        weights = self._within(text, found.ids, found.offsets, turns)
        return Tokens(np.array(found.ids, np.int32), weights * document.weight)

    def _pair(self, document: Document) -> Tokens:
        if document.options or any(len(message) > 2 for message in document.messages):
            raise BadRow("it has tools or reasoning, and the tokenizer has no chat template")
        prompt = _joined(document.messages[:-1], document.joint or "")
        found = self._inner.encode(prompt + document.messages[-1]["content"])
        stops = np.array(found.offsets).reshape(-1, 2)[:, 1]
        ids, learnt = np.array(found.ids, np.int32), np.maximum.accumulate(stops > len(prompt))
        if self._end not in ids[-1:]:
            ids, learnt = np.append(ids, np.int32(self._end)), np.append(learnt, True)
        learnt[-1], ids = True, self._begun_once(ids)
        # By the tokens and not by the offsets, which some tokenizers trim of spaces.
        asked = self._opening(prompt) if prompt.endswith(" ") else []
        weights = learnt[len(learnt) - len(ids) :] * np.float32(document.weight)
        return Tokens(ids, weights, ids[: len(asked)].tolist() != asked)

    def prompt(self, document: Document, heals: bool = False) -> list[int]:
        """The tokens that, in training, come before the response."""
        if document.text:
            return self._opening(document.text)
        if document.joint is not None and not self.has_template:
            text = _joined(document.messages, document.joint)
            return self._opening(text.removesuffix(" ") if heals else text)
        return self._inner.encode(self._chat.prompt(document), add_special_tokens=False).ids

    def passage(self, document: Document, length: int = 0) -> list[int]:
        """The tokens of a whole text, or of all before a response, cut at `length` if given."""
        [(before, body, after)] = self.framed([document.text or source_of(document)])
        body = body[: length - len(before) - len(after)] if length else body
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

    def said(self, tokens: Sequence[int]) -> Said:
        """Take an answer apart."""
        text = self.spelled(tokens)
        final = _REASONING_END.split(text)[-1]
        call = self._call_opening.search(final)
        return Said(
            text, self._markup.sub("", final).strip(), final[call.start() :] if call else ""
        )

    @functools.cached_property
    def _markup(self) -> re.Pattern[str]:
        return re.compile("|".join(re.escape(self.name_of(token)) for token in self._special))

    @functools.cached_property
    def _call_opening(self) -> re.Pattern[str]:
        """What the chat template writes before a call of a tool, or else the call's own JSON."""
        before = _REASONING_END.split(self.spelled(self._answer(_CALL)).partition(_TOOL)[0])[-1]
        opening = before.partition("{")[0].strip().partition("\n")[0]
        return re.compile(re.escape(opening) or r'\{\s*"(name|arguments|parameters)"\s*:')

    def stripped(self, tokens: list[int]) -> list[int]:
        """Without the white space at their end."""
        stop = len(tokens)
        while stop and not self.spelled(tokens[stop - 1 : stop]).strip():
            stop -= 1
        return tokens[:stop]

    def end_tokens(self, model: Preprocessing) -> list[int]:
        """Those that the published model stops at, and those that training has taught."""
        end_ids = (model.generation or self._generation).get("eos_token_id")
        ends = list(end_ids) if isinstance(end_ids, list) else [end_ids]
        if not model.is_published or end_ids is None:
            ends.append(self._end)
        if not model.is_published and self.has_template:
            ends += self._taught_ends
        return sorted({end for end in ends if isinstance(end, int)})

    def special_tokens(self, texts: Sequence[str]) -> set[int]:
        """Those that some of these texts are the names of."""
        return self._special.intersection(map(self._inner.token_to_id, texts))

    @property
    def has_template(self) -> bool:
        return bool(self._config.get("chat_template"))

    def name_of(self, token: int) -> str:
        return self._inner.id_to_token(token) or str(token)

    @functools.cached_property
    def turn_ends(self) -> list[int]:
        """The tokens with which the chat template closes an answer. None, unless it closes the
        last. Some close the earlier ones with another."""
        ends = [end for earlier in (0, 1) for end in self._answer(_ANSWER, earlier)[-1:]]
        if ends and ends[0] not in self._special:
            return []
        return list(dict.fromkeys(end for end in ends if end in self._special)) or [self._end]

    @functools.cached_property
    def _taught_ends(self) -> list[int]:
        """A call may end with a token of its own. One that also ends reasoning is no end."""
        words = self._answer(_ANSWER | {REASONING: "A"})
        while words and (words[-1] in self._special or not self.spelled(words[-1:]).strip()):
            words.pop()
        ends = [*self.turn_ends, *self._special.intersection(self._answer(_CALL)[-1:])]
        return [end for end in ends if end not in words]

    def _answer(self, message: Message, later_turns: int = 0) -> list[int]:
        """The tokens that are learnt of it, or none if the template has no place for it."""
        turns = ({"role": "user", "content": "A"}, message) * (1 + later_turns)
        with contextlib.suppress(BadRow):  # which its rows then say for themselves
            text, spans = self._chat.write(Document("", Key(), messages=turns))
            found = self._inner.encode(text, add_special_tokens=False)
            weights = self._within(text, found.ids, found.offsets, spans[:1])
            return self.stripped(np.array(found.ids)[weights > 0].tolist())
        return []

    def _opening(self, text: str) -> list[int]:
        ids = self._begun_once(np.array(self._inner.encode(text).ids, np.int32)).tolist()
        return ids[: len(ids) - (ids[-1:] == [self._end])]

    def _begun_once(self, ids: np.ndarray) -> np.ndarray:
        """A text may already spell out the token that the tokenizer puts before it."""
        return ids[1:] if len(ids) > 1 and ids[0] == ids[1] == self._begin else ids

    @functools.cached_property
    def _chat(self) -> Chat:
        return Chat(self._config)

    def _within(
        self, text: str, ids: list[int], offsets: list[Span], turns: list[Turn]
    ) -> np.ndarray:
        """Weigh the tokens of each turn, and the one that ends it, so that the model can stop.
        A line break after that is learnt too, as in TRL."""
        starts, stops = np.array(offsets).reshape(-1, 2).T
        weights = np.zeros(len(ids), np.float32)
        for start, stop, reach, weight in turns:
            own = [ids[at] for at in np.flatnonzero((stops > start) & (starts < reach))]
            rest = (ids[at] for at in np.flatnonzero((starts >= stop) & (starts < reach)))
            is_closing = all(it in self._special or not self.spelled([it]).strip() for it in rest)
            if is_closing and self._special.intersection(self.stripped(own)[-1:]):
                stop = reach
            else:
                for after in np.flatnonzero(starts >= stop):
                    if ids[after] in self._special:
                        stop = stops[after] + text.startswith("\n", stops[after])
                        break
                    if text[starts[after] : stops[after]].strip():
                        break
            weights[(stops > start) & (starts < stop)] = weight
        return weights


def source_of(document: Document) -> str:
    answered = document.messages[-1]["role"] == "assistant"
    return _joined(document.messages[: len(document.messages) - answered], "")


def _joined(messages: Sequence[Message], joint: str) -> str:
    return "\n\n".join(message["content"] for message in messages) + joint

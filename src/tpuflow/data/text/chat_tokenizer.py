"""Turns dialogues into tokens, marks those that are learnt, and knows where an answer ends."""

import contextlib
import functools
import re
from collections.abc import Sequence

import numpy as np

from tpuflow.core.errors import InputError
from tpuflow.core.schema import Preprocessing
from tpuflow.data.formats.contract import BadRow
from tpuflow.data.splitting.keys import Key
from tpuflow.data.text.chat import Chat, Turn
from tpuflow.data.text.documents import Document
from tpuflow.data.text.messages import REASONING, Message
from tpuflow.data.text.templates import Span
from tpuflow.data.text.tokenizer import Tokenizer, Tokens, joined
from tpuflow.models.answer_metrics import Said

_REASONING_END = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final<\|message\|>")
# Turns to try a chat template with.
_TOOL, _ANSWER = "probed_tool", {"role": "assistant", "content": "A"}
_FUNCTION = {"id": "a" * 9, "type": "function", "function": {"name": _TOOL, "arguments": {}}}
_CALL = {"role": "assistant", "content": "", "tool_calls": [_FUNCTION]}


class ChatTokenizer(Tokenizer):
    @property
    def has_template(self) -> bool:
        return bool(self._config.get("chat_template"))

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

    def prompt(self, document: Document, heals: bool = False) -> list[int]:
        """The tokens that, in training, come before the response."""
        if document.text:
            return self._opening(document.text)
        if document.joint is not None and not self.has_template:
            text = joined(document.messages, document.joint)
            return self._opening(text.removesuffix(" ") if heals else text)
        return self._inner.encode(self._chat.prompt(document), add_special_tokens=False).ids

    def end_tokens(self, model: Preprocessing) -> list[int]:
        """Those that the published model stops at, and those that training has taught."""
        end_ids = (model.generation or self._generation).get("eos_token_id")
        ends = list(end_ids) if isinstance(end_ids, list) else [end_ids]
        if not model.is_published or end_ids is None:
            ends.append(self._end)
        if not model.is_published and self.has_template:
            ends += self._taught_ends
        return sorted({end for end in ends if isinstance(end, int)})

    def said(self, tokens: Sequence[int]) -> Said:
        """Take an answer apart."""
        text = self.spelled(tokens)
        final = _REASONING_END.split(text)[-1]
        call = self._call_opening.search(final)
        return Said(
            text, self._markup.sub("", final).strip(), final[call.start() :] if call else ""
        )

    @functools.cached_property
    def turn_ends(self) -> list[int]:
        """The tokens with which the chat template closes an answer. None, unless it closes the
        last. Some close the earlier ones with another."""
        ends = [end for earlier in (0, 1) for end in self._answer(_ANSWER, earlier)[-1:]]
        if ends and ends[0] not in self._special:
            return []
        return list(dict.fromkeys(end for end in ends if end in self._special)) or [self._end]

    def _pair(self, document: Document) -> Tokens:
        if document.options or any(len(message) > 2 for message in document.messages):
            raise BadRow("it has tools or reasoning, and the tokenizer has no chat template")
        prompt = joined(document.messages[:-1], document.joint or "")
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

    @functools.cached_property
    def _markup(self) -> re.Pattern[str]:
        return re.compile("|".join(re.escape(self.name_of(token)) for token in self._special))

    @functools.cached_property
    def _call_opening(self) -> re.Pattern[str]:
        """What the chat template writes before a call of a tool, or else the call's own JSON."""
        before = _REASONING_END.split(self.spelled(self._answer(_CALL)).partition(_TOOL)[0])[-1]
        opening = before.partition("{")[0].strip().partition("\n")[0]
        return re.compile(re.escape(opening) or r'\{\s*"(name|arguments|parameters)"\s*:')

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

    def stripped(self, tokens: list[int]) -> list[int]:
        """Without the white space at their end."""
        stop = len(tokens)
        while stop and not self.spelled(tokens[stop - 1 : stop]).strip():
            stop -= 1
        return tokens[:stop]

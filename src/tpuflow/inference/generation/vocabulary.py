"""What generation needs of a model's tokenizer: where an answer ends, and what it then says."""

import functools
from typing import Any

from tpuflow.core.schema import TEXT, Preprocessing
from tpuflow.data.text.chat_tokenizer import ChatTokenizer
from tpuflow.data.text.grammar import Grammars, tokenizer_fault
from tpuflow.inference.generation.sampling import Rules
from tpuflow.inference.generation.sequences import Sequence
from tpuflow.models.generation_config import HONOURED

CONTEXT_TOKENS = 4  # on which the spelling of the next may depend


class Vocabulary:
    def __init__(self, tokenizer: ChatTokenizer, learnt: Preprocessing) -> None:
        column, generation = learnt.row.inputs[TEXT], dict[str, Any](learnt.generation)
        self.tokenizer, self._heals = tokenizer, learnt.heals_prompts
        self.follows_prompt = column.kind == "tokens"  # else the prompt is an encoder's
        generation["suppress_tokens"] = tuple(generation.get("suppress_tokens") or ())
        self.rules = Rules(
            tuple(tokenizer.end_tokens(learnt)),
            column.vocabulary,
            **{name: generation[name] for name in HONOURED[1:] if generation.get(name)},
        )
        self._stop_tokens = functools.lru_cache(1024)(tokenizer.special_tokens)
        self.grammars = Grammars(tokenizer.content, column.vocabulary, self.rules.ends)
        self._spelled = functools.cache(tokenizer.spelled_within)

    def has_stopped(self, sequence: Sequence) -> bool:
        last, stops = sequence.new[-1], sequence.request.options.stop
        if last in self.rules.ends or not stops:
            return last in self.rules.ends
        if last in self._stop_tokens(stops):  # which are not in the text
            return True
        # Only the end is looked at, until that has one. A character takes four tokens at most.
        end = self._text(sequence, max(0, len(sequence.new) - 4 * (max(map(len, stops)) + 1)))
        return any(it in end for it in stops) and any(it in self._text(sequence) for it in stops)

    def answer(self, sequence: Sequence) -> str:
        text = self._text(sequence)
        stops = (text.index(stop) for stop in sequence.request.options.stop if stop in text)
        return text[: min(stops, default=len(text))]

    def logprobs(self, sequence: Sequence) -> list[dict[str, Any]]:
        """Each token with the likeliest in its place, where its request asks for them."""

        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token_id": token, "token": self._spelled(token), "logprob": logprob}

        if sequence.request.options.logprobs is None:
            return []
        likeliest = sequence.likeliest or [([], [])] * len(sequence.new)
        each = zip(sequence.new, sequence.logprobs, likeliest, strict=True)
        return [entry(it, own) | {"top": list(map(entry, *top))} for it, own, top in each]

    def bytes_of(self, token: int) -> bytes:
        has_whole_characters = tokenizer_fault(self.tokenizer.content)
        return (
            self._spelled(token).encode() if has_whole_characters else self.grammars.bytes_of(token)
        )

    def _text(self, sequence: Sequence, first: int = 0) -> str:
        before = sequence.request.prompt[-CONTEXT_TOKENS:] * self.follows_prompt
        before += sequence.new[max(0, first - CONTEXT_TOKENS) : first]
        text = self.tokenizer.text_of(sequence.new[first:], before[-CONTEXT_TOKENS:])
        return text.removeprefix(" " * (self._heals and not first))

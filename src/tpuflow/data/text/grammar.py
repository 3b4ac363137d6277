"""Holds generated text to a JSON schema, through llguidance."""

import functools
import json
from collections.abc import Sequence
from typing import Any

MAX_SCHEMA_CHARACTERS = 2**18
# Left free to choose its white space, a model may write nothing else.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@functools.lru_cache(256)
def schema_fault(schema: str) -> str:
    """Say why answers cannot be held to it, if they cannot."""
    from llguidance import LLMatcher

    if len(schema) > MAX_SCHEMA_CHARACTERS:
        return f"it has over {MAX_SCHEMA_CHARACTERS:,} characters"
    try:
        if not isinstance(json.loads(schema), dict):
            return "it is no JSON object"
        is_error, said = LLMatcher.validate_grammar_with_warnings(_grammar(schema))
    except (ValueError, RecursionError) as error:
        is_error, said = True, [str(error)]
    return " ".join(said[0].split())[:300] if is_error or said else ""


@functools.lru_cache(4)
def tokenizer_fault(tokenizer: bytes) -> str:
    """Say why a model with this `tokenizer.json` cannot be held to any schema, if it cannot."""
    from llguidance import LLTokenizer

    try:
        LLTokenizer(tokenizer.decode(), eos_token=0, slices=[])
    except ValueError:
        return "the model's tokenizer cannot spell every byte, as JSON needs"
    return ""


class Grammars:
    def __init__(self, tokenizer: bytes, vocabulary: int, ends: Sequence[int]) -> None:
        self._given = tokenizer, vocabulary, list(ends)
        self._fresh = functools.lru_cache(64)(self._matcher_of)

    def matcher(self, schema: str) -> Any:
        return self._fresh(schema).deep_copy()

    def bytes_of(self, token: int) -> bytes:
        """A token may hold a part of a character. llguidance marks special ones with 0xFF."""
        content = self._tokenizer.decode_bytes([token])
        return content.removeprefix(b"\xff") or content

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from llguidance import LLTokenizer

        content, vocabulary, ends = self._given
        return LLTokenizer(content.decode(), vocabulary, ends)

    def _matcher_of(self, schema: str) -> Any:
        from llguidance import LLMatcher

        return LLMatcher(self._tokenizer, _grammar(schema), log_level=0)


def _grammar(schema: str) -> str:
    from llguidance import LLMatcher

    return LLMatcher.grammar_from_json_schema(schema, defaults=_SPACING)

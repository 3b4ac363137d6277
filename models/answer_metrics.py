"""Metrics of a generated answer against its reference. Higher is better for all of them."""

import collections
import functools
import inspect
import json
import math
import numbers
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tpuflow.config.settings import Settings
from tpuflow.core import user_code
from tpuflow.core.errors import InputError, suggest

KEY = "evaluate.metrics"
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_SEPARATORS = r"\s!-/:-@\[-`{-~\u00a1-\u00bf\u2000-\u206f\u3000-\u303f\uff01-\uff0f\uff1a-\uff20"
_WORD = re.compile(f"[{_UNSPACED}]|[^{_UNSPACED}{_SEPARATORS}]+")


class Said(NamedTuple):
    text: str  # all of the turn, without the token that ends it
    final: str  # without reasoning, special tokens, and white space around it
    calls: str  # from its first call of a tool on


# It gives nothing for a turn that it does not count.
Measure = Callable[[Said, Said, str], float | None]


def exact_match(answer: Said, reference: Said, prompt: str) -> float:
    return answer.final == reference.final


def valid_json(answer: Said, reference: Said, prompt: str) -> float:
    try:
        json.loads(answer.final, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return 0
    return 1


def tool_call(answer: Said, reference: Said, prompt: str) -> float | None:
    return _parsed(answer.calls) == _parsed(reference.calls) if reference.calls else None


def rouge_n(size: int, answer: Said, reference: Said, prompt: str) -> float:
    ours, theirs = (
        collections.Counter(zip(*(words[at:] for at in range(size)), strict=False))
        for words in map(_words, (answer, reference))
    )
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def rouge_l(answer: Said, reference: Said, prompt: str) -> float:
    """By the longest common subsequence, found with a bit for each word (Hyyrö, 2004)."""
    ours, theirs = _words(answer), _words(reference)
    places = collections.defaultdict[str, int](int)
    for at, word in enumerate(theirs):
        places[word] |= 1 << at
    unmatched = every = (1 << len(theirs)) - 1
    for word in ours:
        met = unmatched & places[word]
        unmatched = ((unmatched + met) | (unmatched - met)) & every
    return 2 * (len(theirs) - unmatched.bit_count()) / max(1, len(ours) + len(theirs))


METRICS: dict[str, Measure] = {
    "exact_match": exact_match,
    "valid_json": valid_json,
    "tool_call": tool_call,
    "rouge1": functools.partial(rouge_n, 1),
    "rouge2": functools.partial(rouge_n, 2),
    "rougeL": rouge_l,
    "rouge": rouge_l,
}


def name_of(metric: str) -> str:
    """A user's function goes by its own name."""
    return metric.rpartition(":")[2]


def asked(settings: Settings) -> dict[str, str]:
    """Return each by its name, as the settings give it. This imports no code."""
    given, judged, found = settings.evaluate.metrics, settings.promote.metric, dict[str, str]()
    is_unlisted = judged in METRICS and judged not in map(name_of, given)
    for metric in (*given, judged) if is_unlisted or user_code.is_reference(judged) else given:
        if metric not in METRICS and not user_code.is_reference(metric):
            hint = suggest(metric, [*METRICS, "package.module:function"])
            raise InputError(f"{KEY}: there is no metric of answers {metric!r:.80}. {hint}")
        if found.setdefault(name_of(metric), metric) != metric:
            raise InputError(f"{KEY}: two are called {name_of(metric)}. Rename one.")
    return found


def measure_of(metric: str) -> Measure:
    if metric in METRICS:
        return METRICS[metric]
    function = user_code.find(metric, KEY)
    try:
        signature = inspect.signature(function)
        reads_prompt = "prompt" in signature.parameters
        signature.bind("", "", **{"prompt": ""} if reads_prompt else {})
    except (TypeError, ValueError):
        raise InputError(f"{KEY}: {metric} should be a function of (answer, reference).") from None

    def measure(answer: Said, reference: Said, prompt: str) -> float:
        with user_code.blamed(KEY, f"{metric} of the answer {answer.text!r:.100}"):
            value = function(
                answer.text, reference.text, **{"prompt": prompt} if reads_prompt else {}
            )
        if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
            raise InputError(f"{KEY}: {metric} returns {value!r:.80}. Return a number or a bool.")
        return float(value)

    return measure


def _words(said: Said) -> list[str]:
    return _WORD.findall(said.final.lower())


def _parsed(calls: str) -> list[Any]:
    """As JSON objects where they are such, so that spacing and the order of keys do not count."""
    calls, pieces, at = re.sub(r"\[CALL_ID\]\w+", "", calls), list[Any](), 0
    while (start := calls.find("{", at)) >= 0:
        pieces += calls[at:start].split()
        try:
            found, at = json.JSONDecoder().raw_decode(calls, start)
        except (ValueError, RecursionError):
            found, at = "{", start + 1
        if isinstance(found, dict) and "name" in found:
            found.pop("id", None)  # which no model could guess
        pieces.append(found)
    return pieces + calls[at:].split()

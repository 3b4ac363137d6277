"""Reads one message of a conversation, however its dataset spells it."""

import json
import math
import unicodedata
from collections.abc import Iterator
from typing import Any

from tpuflow.data.formats.contract import BadRow, plain_name

Message = dict[str, Any]  # with the keys that `transformers` gives a chat template

ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant")
ROLES |= dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool")
REASONING = "reasoning_content"
REASONINGS = (REASONING, "reasoning", "thinking")
MARKS = ("train", "training", "weight", "loss_weight", "loss", "loss_mask", "step_loss_mask")
# These would change what is read or learnt, in ways that are not implemented.
UNREAD = (
    "train_detail",
    "training_detail",
    "mask",
    "masked",
    "channel",
    "audio",
    "image",
    "images",
    "refusal",
    "functions",
    "function_calls",
    "tools",
)
MAX_WEIGHT = 1000
_PARTS = dict.fromkeys(("text", "input_text", "output_text"), "text")
_PARTS |= dict.fromkeys(("thinking", "reasoning"), "reasoning")
_PARTS |= dict.fromkeys(("tool_use", "tool_call"), "call")
_TRUTHS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def message_of(turn: Any) -> tuple[Message, float]:
    """Return it and its weight, which is 0 for a response that is marked as not to be learnt."""
    fields = fields_of(turn)
    if name := next((name for name in UNREAD if fields.get(name)), ""):
        raise BadRow(f"one of its messages holds {name}, which is not read (remove it)")
    role, said = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    calls = fields.get("tool_calls") or [fields[name] for name in fields.keys() & {"function_call"}]
    thoughts = [text_of(fields[name]) for name in REASONINGS if fields.get(name)][:1]
    for name in () if thoughts else fields.keys() & {"reasoning_details", "thinking_blocks"}:
        blocks = map(fields_of, decoded(fields[name], list, name))  # some are encrypted
        thoughts = [
            text_of(it[n]) for it in blocks for n in ("text", "thinking", "summary") if it.get(n)
        ]
    if not isinstance(role, str) or (said is None and not calls):
        raise BadRow("one of its messages lacks a role or content")
    role = plain_name(unicodedata.normalize("NFKC", role)).strip(".: ")
    role = ROLES.get(role, role)
    if role == "tool" and isinstance(said, dict | list) and not _are_parts(said):
        said = json.dumps(said, ensure_ascii=False, default=str)
    if isinstance(said, list):
        parts = [(_kind_of(part), part) for part in said]
        said = "".join(_text_in(part) for kind, part in parts if kind == "text")
        thoughts += [_text_in(part) for kind, part in parts if kind == "reasoning"]
        calls = calls or [part for kind, part in parts if kind == "call"]
    message: Message = {"role": role, "content": text_of("" if said is None else said)}
    if role in ("function_call", "tool_call"):
        calls = decoded(message["content"], list | dict, "function_call")
        message = {"role": "assistant", "content": "", "written_call": message["content"]}
    if calls:
        calls = decoded(calls, list | dict, "tool_calls")
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if thoughts:
        message[REASONING] = "".join(thoughts)
    message |= {name: text_of(fields[name]) for name in ("name", "tool_call_id") if name in fields}
    weight = math.prod(weight_of(name, fields[name]) for name in MARKS if name in fields)
    if message["role"] != "assistant" and fields.get("train") is True:
        raise BadRow(f"its {role} message has train: true, but only responses are learnt")
    return message, weight if message["role"] == "assistant" else 1


def with_results_apart(turns: list[Any]) -> Iterator[Any]:
    """Anthropic's format has the results of tools as parts of the user's message."""
    for turn in turns:
        parts = turn.get("content") if isinstance(turn, dict) else None
        if not isinstance(parts, list) or not any(map(_is_result, parts)):
            yield turn
            continue
        for part in filter(_is_result, parts):
            said = part.get("content") or ""
            yield {"role": "tool", "content": said, "tool_call_id": part.get("tool_use_id")}
        if rest := [part for part in parts if not _is_result(part)]:
            yield turn | {"content": rest}


def weight_of(name: str, mark: Any) -> float:
    try:
        weight = float(_TRUTHS.get(str(mark).strip().lower(), mark))
    except (TypeError, ValueError):
        weight = math.nan
    is_weight = "weight" in name
    if not (0 <= weight <= MAX_WEIGHT if is_weight else weight in (0, 1)):
        known = f"from 0 to {MAX_WEIGHT:,}" if is_weight else "true and false, or 1 and 0"
        raise BadRow(
            f"its {name} is {mark!r:.40}, and only {known} are honoured (if it is no weight, "
            "remove it, or list a row's own field in data.ignore)"
        )
    return weight


def decoded(value: Any, kind: Any, name: str) -> Any:
    """Datasets often hold JSON as text, since its shape differs between rows."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise BadRow(f"its {name} is not JSON of the usual shape")
    return value


def fields_of(record: Any) -> dict[str, Any]:
    items = record.items() if isinstance(record, dict) else ()
    return {plain_name(key): value for key, value in items if _is_given(value)}


def text_of(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise BadRow("it holds something other than text where text belongs")
    return value if isinstance(value, str) else json.dumps(value)


def _are_parts(content: Any) -> bool:
    kinds = (*_PARTS, "image", "image_url")
    listed = content if isinstance(content, list) else []
    return any(isinstance(part, dict) and part.get("type") in kinds for part in listed)


def _is_result(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_result"


def _kind_of(part: Any) -> str:
    fields = fields_of(part)
    if (kind := str(fields.get("type", "text"))) not in _PARTS:
        raise BadRow(
            f"one of its messages holds a part of the type {kind!r:.40}, which is not read"
        )
    if name := next((n for n in MARKS if n in fields and weight_of(n, fields[n]) != 1), ""):
        raise BadRow(f"a part of a message has its own {name} (put that on the message)")
    return _PARTS[kind]


def _text_in(part: Any) -> str:
    if not isinstance(part, dict):
        return text_of(part)
    fields = fields_of(part)
    return text_of(next((fields[name] for name in ("text", *REASONINGS) if name in fields), None))


def _call(given: Any) -> dict[str, Any]:
    """OpenAI's format has the arguments as text, and templates expect an object."""
    call = decoded(given, dict, "tool call")
    function = decoded(call.get("function") or call, dict, "tool call")
    given = next(filter(None, map(function.get, ("arguments", "parameters", "input", "args"))), {})
    arguments = decoded(given, dict, "tool call's arguments")
    named = {"id": call["id"]} if call.get("id") else {}
    function = {"name": text_of(function.get("name")), "arguments": arguments}
    return named | {"type": "function", "function": function}


def _is_given(value: Any) -> bool:
    return value is not None and not (isinstance(value, float) and math.isnan(value))

"""Reads one message of a conversation, however its dataset spells it."""

import json
import math
from typing import Any

from tpuflow.data.formats.contract import BadRow, plain_name

Message = dict[str, Any]  # with the keys that `transformers` gives a chat template

ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant")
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
_TRUTHS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def message_of(turn: Any) -> tuple[Message, bool]:
    """Return it, and false if it is a response that is marked as not to be learnt."""
    fields = fields_of(turn)
    if name := next((name for name in UNREAD if fields.get(name)), ""):
        raise BadRow(f"one of its messages holds {name}, which is not read (remove it)")
    role, said = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    calls = fields.get("tool_calls") or [fields[name] for name in fields.keys() & {"function_call"}]
    if not isinstance(role, str) or (said is None and not calls):
        raise BadRow("one of its messages lacks a role or content")
    if isinstance(said, list):
        said = "".join(text_of(p.get("text") if isinstance(p, dict) else p) for p in said)
    role = ROLES.get(plain_name(role), plain_name(role))
    message: Message = {"role": role, "content": text_of("" if said is None else said)}
    if role in ("function_call", "tool_call"):
        calls = decoded(message["content"], list | dict, "function_call")
        message = {"role": "assistant", "content": "", "written_call": message["content"]}
    if calls:
        calls = decoded(calls, list | dict, "tool_calls")
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if reasoning := next((fields[name] for name in REASONINGS if fields.get(name)), None):
        message[REASONING] = text_of(reasoning)
    message |= {name: text_of(fields[name]) for name in ("name", "tool_call_id") if name in fields}
    marks = [is_learnt(name, fields[name]) for name in MARKS if name in fields]
    if message["role"] != "assistant" and fields.get("train") is True:
        raise BadRow(f"its {role} message has train: true, but only responses are learnt")
    return message, message["role"] != "assistant" or all(marks)


def is_learnt(name: str, mark: Any) -> bool:
    try:
        weight = float(_TRUTHS.get(str(mark).strip().lower(), mark))
    except (TypeError, ValueError):
        weight = math.nan
    if weight not in (0, 1):
        raise BadRow(
            f"its {name} is {mark!r:.40}, and only true and false, or 1 and 0, are honoured (if it "
            "is no weight, remove it, or list a row's own field in data.ignore)"
        )
    return bool(weight)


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


def _call(given: Any) -> dict[str, Any]:
    """OpenAI's format has the arguments as text, and templates expect an object."""
    call = decoded(given, dict, "tool call")
    function = decoded(call.get("function", call), dict, "tool call")
    arguments = decoded(function.get("arguments") or {}, dict, "tool call's arguments")
    named = {"id": call["id"]} if call.get("id") else {}
    function = {"name": text_of(function.get("name")), "arguments": arguments}
    return named | {"type": "function", "function": function}


def _is_given(value: Any) -> bool:
    return value is not None and not (isinstance(value, float) and math.isnan(value))

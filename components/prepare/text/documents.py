"""Finds the text, the prompt and response, or the conversation in a record."""

import json
import math
from dataclasses import dataclass
from typing import Any

from tpuflow.components.prepare.formats.contract import BadRow, plain_name
from tpuflow.core.settings import DataSettings

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "input")
RESPONSES = ("response", "completion", "output", "answer")
TEXTS = ("text", "content", "sequence")
SYSTEMS = ("system", "system_prompt")
ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant")
# To pass over one of these would teach the model something else than the row means.
UNREAD = ("history", "tools", "tool_calls", "function_call", "reasoning_content")

Message = dict[str, str]


@dataclass(frozen=True)
class Document:
    """Plain text, which is all learnt, or messages, of which the assistant's are."""

    id: str
    identity: bytes  # decides its split
    text: str = ""
    messages: tuple[Message, ...] = ()
    joint: str | None = None  # between a prompt and a response, where there is no chat template
    is_cut_short: bool = False  # the text goes on in another split
    answer: str | None = None  # that a prompt came with


def document_of(record: Any, place: str, data: DataSettings, is_prompt: bool = False) -> Document:
    """A prompt needs no response, and its messages end before the one that it has."""
    fields = _fields({data.text or TEXTS[0]: record} if isinstance(record, str) else record)
    content = _content(fields, data, is_prompt)
    try:
        identity = json.dumps(content, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise BadRow("it holds half of a surrogate pair, which is no character") from None
    messages = content.get("messages", ())
    if is_prompt and messages and messages[-1]["role"] == "assistant":
        content |= {"messages": messages[:-1], "answer": messages[-1]["content"] or None}
    role, lack = ("user", "prompt") if is_prompt else ("assistant", "response to learn")
    if "messages" in content and not any(
        m["role"] == role and m["content"].strip() for m in messages
    ):
        raise BadRow(f"it has no {lack}")
    if data.id and not is_prompt:
        _named(fields, data.id, "data.id")
        place = id_of(record, data)
        identity = place.encode()
    return Document(place, identity, **content)


def id_of(record: Any, data: DataSettings) -> str:
    found = _fields(record).get(plain_name(data.id), "") if data.id else ""
    return str(found).strip().encode(errors="backslashreplace").decode()


def _fields(record: Any) -> dict[str, Any]:
    items = record.items() if isinstance(record, dict) else ()
    return {plain_name(key): value for key, value in items if _is_given(value)}


def _content(fields: dict[str, Any], data: DataSettings, is_prompt: bool) -> dict[str, Any]:
    def first(names: tuple[str, ...]) -> str:
        return next((name for name in names if name in fields), "")

    system = _text(fields.get(first(SYSTEMS), ""))
    main = data.text or (first(CHATS) if not data.label else "")
    if data.label or (not main and first(PROMPTS) and (is_prompt or first(RESPONSES))):
        prompt = _named(fields, data.text or first(PROMPTS) or PROMPTS[0], "data.text")
        if is_prompt:
            response = fields.get(
                plain_name(data.label or first(RESPONSES)),
                prompt[:0] if isinstance(prompt, list) else "",
            )
        else:
            response = _named(fields, data.label or first(RESPONSES), "data.label")
        _refuse_unread(fields)
        if isinstance(prompt, list) and isinstance(response, list):
            return {"messages": _messages(prompt + response, system)}
        if not data.text and first(PROMPTS) != "input":  # as Alpaca and Dolly have it
            given = [_text(fields[name]) for name in ("input", "context") if fields.get(name)]
            prompt = "\n\n".join([_text(prompt), *given])
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        # A `prompt` is the very text that the response goes on from. A question needs an end.
        joint = "" if plain_name(data.text or first(PROMPTS)) == "prompt" else "\n"
        return {"messages": _messages(turns, system), "joint": joint}
    value = _named(
        fields, main or first(TEXTS) or (PROMPTS if is_prompt else TEXTS)[0], "data.text"
    )
    if isinstance(value, list):
        _refuse_unread(fields)
        return {"messages": _messages(value, system)}
    if plain_name(main) in CHATS:
        raise BadRow(f"its {main} are one string, and not a list")
    if not _text(value).strip():
        raise BadRow("its text is empty")
    return {"text": _text(value)}


def _named(fields: dict[str, Any], name: str, key: str) -> Any:
    if plain_name(name) not in fields:
        raise BadRow(
            f"it has no {name!r:.40}, only {', '.join(fields) or 'nothing'!s:.200} "
            f"(name the field in {key})"
        )
    return fields[plain_name(name)]


def _messages(turns: list[Any], system: str) -> tuple[Message, ...]:
    messages = []
    for turn in turns:
        fields = _fields(turn)
        role, said = (
            fields.get("role", fields.get("from")),
            fields.get("content", fields.get("value")),
        )
        _refuse_unread(fields)
        if fields.get("weight") == 0:
            raise BadRow("one of its messages has weight 0, but every response is learnt")
        if not isinstance(role, str) or said is None:
            raise BadRow("one of its messages lacks a role or content")
        if isinstance(said, list):
            said = "".join(_text(p.get("text") if isinstance(p, dict) else p) for p in said)
        messages.append(
            {"role": ROLES.get(plain_name(role), plain_name(role)), "content": _text(said)}
        )
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return tuple(messages)


def _refuse_unread(fields: dict[str, Any]) -> None:
    if name := next((name for name in UNREAD if fields.get(name)), ""):
        raise BadRow(f"it holds {name}, which is not read (write it into the messages)")


def _is_given(value: Any) -> bool:
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise BadRow("it holds something other than text where text belongs")
    return value if isinstance(value, str) else json.dumps(value)

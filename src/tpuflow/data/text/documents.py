"""Finds the text, the prompt and response, or the conversation in a record."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tpuflow.config.settings import DataSettings
from tpuflow.core.errors import suggest
from tpuflow.data.formats.contract import BadRow, plain_name
from tpuflow.data.splitting.keys import Key, hash_of
from tpuflow.data.text.messages import (
    REASONING,
    REASONINGS,
    Message,
    decoded,
    fields_of,
    message_of,
    text_of,
    weight_of,
    with_results_apart,
)
from tpuflow.data.text.records import is_padded, without_nulls

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "input")
RESPONSES = ("response", "completion", "output", "answer")
TEXTS = ("text", "content", "sequence")
SYSTEMS = ("system", "system_prompt")
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
# To pass over one of these would teach the model something else than the row means.
UNREAD = (
    "history",
    "tool_calls",
    "function_call",
    "documents",
    "chosen",
    "rejected",
    "image",
    "images",
    "videos",
    "audios",
    "chat_template",
    "labels",
    "completion_mask",
)
VERDICTS = ("label", "kto_tag")  # false for a response that is an example of a bad one
ROW_WEIGHTS = ("train", "weight", "loss_weight", "sample_weight")
TELLING_CHARACTERS = 200


class Unlearnt(Exception):
    """The row asks not to be learnt."""


@dataclass(frozen=True)
class Document:
    """Plain text, which is all learnt, or messages, of which the assistant's are."""

    id: str
    key: Key
    text: str = ""
    messages: tuple[Message, ...] = ()
    unlearnt: tuple[int, ...] = ()  # the places of responses that are only read
    weights: Mapping[int, float] = field(default_factory=dict)  # of responses, unless 1
    weight: float = 1  # of all of it
    marked_turns: int = 0  # how many of those are marked so, and not part of a prompt
    options: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    joint: str | None = None  # between a prompt and a response, where there is no chat template
    is_cut_short: bool = False  # the text goes on in another split
    answer: str | None = None  # that a prompt came with

    @property
    def is_weighted(self) -> bool:
        return bool(self.weights) or self.weight != 1


def document_of(record: Any, place: str, data: DataSettings, is_prompt: bool = False) -> Document:
    """A prompt needs no response, and its messages end before the one that it has."""
    fields = fields_of({data.text or TEXTS[0]: record} if isinstance(record, str) else record)
    for name in data.ignore:
        fields.pop(plain_name(name), None)
    fields = without_nulls(fields) if is_padded(fields.get("tools")) else fields
    content = _content(fields, data, is_prompt)
    try:
        key = _key(content)
    except UnicodeEncodeError:
        raise BadRow("it holds half of a surrogate pair, which is no character") from None
    messages = content.get("messages", ())
    if is_prompt and messages and messages[-1]["role"] == "assistant":
        content |= {"messages": messages[:-1], "answer": _label_of(messages[-1])}
    role, lack = ("user", "prompt") if is_prompt else ("assistant", "response to learn")
    spoken = {
        at
        for at, message in enumerate(messages)
        if message["role"] == role and (message["content"].strip() or "tool_calls" in message)
    }
    if "messages" in content and not spoken:
        raise BadRow(f"it has no {lack}{_strange_role(messages)}")
    if not is_prompt:
        known = (*VERDICTS, *ROW_WEIGHTS) if messages else ROW_WEIGHTS[2:]
        marks = [name for name in known if name in fields and name != plain_name(data.label)]
        content["weight"] = math.prod(weight_of(name, fields[name]) for name in marks)
        if spoken and data.turns == "last":
            content["unlearnt"] = (*content["unlearnt"], *range(max(spoken)))
        if not content["weight"] or (messages and spoken <= set(content["unlearnt"])):
            raise Unlearnt
    if data.id and not is_prompt:
        _named(fields, data.id, "data.id")
        place = id_of(record, data)
        key = key._replace(key=hash_of(place.encode()))
    return Document(place, key, **content)


def _strange_role(messages: Sequence[Message]) -> str:
    """A template may know other roles, so one is blamed only where the row lacks a turn."""
    if role := next((it["role"] for it in messages if it["role"] not in USUAL_ROLES), ""):
        return f", and a message has the role {role!r:.40}. {suggest(role, USUAL_ROLES)}"
    return ""


def _label_of(response: Message) -> str | None:
    calls = (
        json.dumps(it["function"], ensure_ascii=False, default=str)
        for it in response.get("tool_calls", ())
    )
    return "\n".join(filter(None, (response["content"], *calls))) or None


def _key(content: dict[str, Any]) -> Key:
    """Conversations that go on from one long opening are copies, as when each turn is a row."""
    if "text" in content:
        return Key(digest := hash_of(json.dumps(content, ensure_ascii=False).encode()), digest)
    json.dumps([content["messages"], content["options"]], ensure_ascii=False, default=str).encode()
    opening, size = [], 0
    for message in content["messages"]:
        opening.append({"role": message["role"], "content": message["content"]})
        size += len(message["content"]) * (message["role"] != "system")
        # A greeting before the user has spoken tells nothing.
        size *= any(it["role"] == "user" for it in opening)
        if size >= TELLING_CHARACTERS and message["role"] == "assistant":
            break
    spelled = {"messages": opening} | {k: content[k] for k in content.keys() & {"joint"}}
    words = [word for message in opening for word in (*message["content"].split(), "\0")]
    return Key(
        hash_of(json.dumps(spelled, ensure_ascii=False).encode()),
        hash_of(" ".join(words).encode()),
    )


def id_of(record: Any, data: DataSettings) -> str:
    found = fields_of(record).get(plain_name(data.id), "") if data.id else ""
    return str(found).strip().encode(errors="backslashreplace").decode()


def _content(fields: dict[str, Any], data: DataSettings, is_prompt: bool) -> dict[str, Any]:
    def first(names: tuple[str, ...]) -> str:
        return next((name for name in names if name in fields), "")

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
        if isinstance(prompt, list) or isinstance(response, list):
            return _dialogue(_turns(prompt, "user"), _turns(response, "assistant"), fields)
        if not data.text and first(PROMPTS) != "input":  # as Alpaca and Dolly have it
            given = [text_of(fields[name]) for name in ("input", "context") if fields.get(name)]
            prompt = "\n\n".join([text_of(prompt), *given])
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        # A `prompt` is the very text that the response goes on from. A question needs an end.
        joint = "" if plain_name(data.text or first(PROMPTS)) == "prompt" else "\n"
        return _dialogue(turns[:1], turns[1:], fields) | {"joint": joint}
    value = _named(
        fields, main or first(TEXTS) or (PROMPTS if is_prompt else TEXTS)[0], "data.text"
    )
    if isinstance(value, list):
        if fields.get("context"):
            raise BadRow(
                "it holds context, which no message has (put it in one, or in data.ignore)"
            )
        last = fields_of([*with_results_apart(value[-1:])][-1]) if value else {}
        is_asked = message_of(last)[0]["role"] != "assistant" if last else False
        if is_asked and first(RESPONSES):  # the messages are then its prompt
            return _dialogue(value, _turns(fields[first(RESPONSES)], "assistant"), fields)
        return _dialogue([], value, fields)
    if plain_name(main) in CHATS:
        raise BadRow(f"its {main} are one string, and not a list")
    if not text_of(value).strip():
        raise BadRow("its text is empty")
    return {"text": text_of(value)}


def _turns(given: Any, role: str) -> list[Any]:
    return given if isinstance(given, list) else [{"role": role, "content": given}]


def _named(fields: dict[str, Any], name: str, key: str) -> Any:
    if plain_name(name) not in fields:
        raise BadRow(
            f"it has no {name!r:.40}, only {', '.join(fields) or 'nothing'!s:.200} "
            f"(name the field in {key})"
        )
    return fields[plain_name(name)]


def _dialogue(prompt: list[Any], response: list[Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Nothing in `prompt` is learnt."""
    if name := next((name for name in UNREAD if fields.get(name)), ""):
        raise BadRow(f"it holds {name}, which is not read (list it in data.ignore, or remove it)")
    prompt = list(with_results_apart(prompt))
    read = list(map(message_of, [*prompt, *with_results_apart(response)]))
    messages, given = [message for message, _ in read], len(prompt)
    marked = [at for at, (_, weight) in enumerate(read) if not weight and at >= given]
    weights = {at: it for at, (_, it) in enumerate(read) if it not in (0, 1) and at >= given}
    unlearnt = [*range(given), *marked]
    if reasoning := next((fields[name] for name in REASONINGS if fields.get(name)), None):
        if not messages or messages[-1]["role"] != "assistant" or REASONING in messages[-1]:
            raise BadRow("its reasoning belongs to no response")
        messages[-1][REASONING] = text_of(reasoning)
    said = next((fields[name] for name in SYSTEMS if fields.get(name)), "")
    system = message_of({"role": "system", "content": said})[0]["content"]
    if system and messages and messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": system})
        unlearnt, weights = [at + 1 for at in unlearnt], {at + 1: w for at, w in weights.items()}
    elif system and messages and messages[0]["content"].strip() != system.strip():
        raise BadRow("it has two different system prompts")
    options = decoded(fields.get("chat_template_kwargs") or {}, dict, "chat_template_kwargs")
    options = {name: value for name, value in options.items() if value is not None}
    functions = decoded(fields.get("functions") or [], list, "functions")  # OpenAI's older name
    tools = decoded(fields.get("tools") or [], list, "tools")
    if tools := tools + [{"type": "function", "function": each} for each in functions]:
        options["tools"] = tools
    return {
        "messages": tuple(messages),
        "unlearnt": tuple(unlearnt),
        "weights": weights,
        "marked_turns": len(marked),
        "options": options,
    }

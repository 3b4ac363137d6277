"""Writes out a conversation with a chat template, and finds the assistant's words in it."""

import contextlib
import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

from tpuflow.data.formats.contract import BadRow
from tpuflow.data.text.documents import USUAL_ROLES, Document
from tpuflow.data.text.messages import REASONING, REASONINGS, Message
from tpuflow.data.text.templates import PLAIN_TEMPLATE, Template

MAX_MESSAGES = 2000
_MARK = "\U0010fffd"
# Templates know one thing by different names. A row's own comes first, and the last is the usual.
_SAME_ROLES = {"developer": ("system",), "tool": ("ipython", "observation", "function", "tool")}

_NO_PLACE = "for which the chat template has no place (name another in data.chat_template)"


class Turn(NamedTuple):
    """A span of text to learn."""

    start: int
    stop: int
    reach: int  # of what closes the turn, as far as is known
    weight: float


class Chat:
    def __init__(self, config: Mapping[str, Any]) -> None:
        """`config` is a tokenizer's."""
        tokens = {key: value for key, value in config.items() if key.endswith("_token") and value}
        sources = templates_in(config) or {"default": PLAIN_TEMPLATE}
        self._templates = {name: Template(source, tokens) for name, source in sources.items()}

    def write(self, document: Document) -> tuple[str, list[Turn]]:
        template, options = self._template_for(document), document.options
        messages = _translated(template, document)
        text = template.render(messages, options)
        weights = {
            at: document.weights.get(at, 1) * (at not in document.unlearnt)
            for at, message in enumerate(messages)
            if message["role"] == "assistant"
        }
        tagged = template.tagged(text, messages, options)
        if tagged and (len(tagged) == len(weights) or len(set(weights.values())) == 1):
            each = list(weights.values()) * len(tagged)
            return text, [Turn(*it, it[1], w) for it, w in zip(tagged, each, strict=False) if w]
        turns = []
        for at, weight in weights.items():
            if weight and (span := _span_of(template, text, messages, options, at)):
                turns.append(Turn(*span, weight))
        return text, turns

    def prompt(self, document: Document) -> str:
        """The text that the assistant's next turn goes on from."""
        template = self._template_for(document)
        return template.render(_translated(template, document), document.options, True)

    def _template_for(self, document: Document) -> Template:
        has_own = "tools" in document.options and "tool_use" in self._templates
        return self._templates["tool_use" if has_own else "default"]


def templates_in(config: Mapping[str, Any]) -> dict[str, str]:
    """A tokenizer may have a second one, for chats with tools."""
    given = config.get("chat_template")
    if not isinstance(given, list):
        return {"default": given} if given else {}
    named = {entry.get("name"): entry.get("template") for entry in given}
    return {n: named[n] for n in ("default", "tool_use") if named.get(n) and named.get("default")}


def _span_of(
    template: Template, text: str, messages: list[Message], options: Mapping[str, Any], at: int
) -> tuple[int, int, int] | None:
    """Templates trim and rewrite messages, so one is found by what changes without it."""
    earlier, prompt = messages[:at], _leading(template, text, messages[:at], options, True)
    is_prompted, reach = bool(prompt), len(_leading(template, text, messages[: at + 1], options))
    if is_prompted and "tool_calls" in messages[at] and messages[at + 1 :] and reach > len(prompt):
        return len(prompt), reach, reach  # what follows a call may depend on it, so it must stay
    marked = [*earlier, {"role": "assistant", "content": _MARK}, *messages[at + 1 :]]
    before, found, after = template.render(marked, options).partition(_MARK)
    start = _shared_start(text, before)
    # What the template adds after its own prompt, as `<think>`, the model must write.
    is_plain = not text[len(prompt) : start].strip()
    if is_prompted and (is_plain or prompt != _leading(template, text, earlier, options)):
        start = min(start, len(prompt))
    stop = len(text) - _shared_start(text[start:][::-1], after[::-1])
    return (start, stop, max(stop, reach)) if found else None


def _leading(
    template: Template,
    text: str,
    messages: list[Message],
    options: Mapping[str, Any],
    is_prompt: bool = False,
) -> str:
    """Return the start of `text` that these first messages give, if they give one. Later turns
    may have made the template drop their reasoning."""
    bare = [{key: it[key] for key in it if key not in REASONINGS} for it in messages]
    for each in (messages, bare)[: bool(messages) + (bare != messages)]:
        with contextlib.suppress(BadRow):
            if text.startswith(found := template.render(each, options, is_prompt)):
                return found
    return ""


def _translated(template: Template, document: Document) -> list[Message]:
    """Return the messages in the template's own terms, or refuse what it would leave out."""
    if len(document.messages) > MAX_MESSAGES:
        raise BadRow(f"it has over {MAX_MESSAGES:,} messages")
    if unknown := sorted(document.options.keys() - template.words):
        raise BadRow(f"it has {unknown[0]!r:.40}, {_NO_PLACE}")
    for role in sorted({it["role"] for it in document.messages} - {*USUAL_ROLES} - template.words):
        # Most templates write any role, so a misspelt response would be read and not learnt.
        if role.isalpha() and (meant := difflib.get_close_matches(role, USUAL_ROLES, 1, 0.75)):
            raise BadRow(f"a message has the role {role!r:.40}. Did you mean {meant[0]!r}?")
    messages = [dict(message) for message in document.messages]
    if "tool_call_id" not in template.words:
        _order_results(messages)
    marked, marks = [dict(message) for message in messages], dict[str, tuple[int, str]]()

    def mark(at: int, what: str) -> str:
        marks[text := f"{_MARK}{len(marks)}{_MARK}"] = at, what
        return text

    for at, message in enumerate(marked):
        message |= {name: mark(at, name) for name in ("content", REASONING) if message.get(name)}
        if "written_call" in message and "tool_calls" not in template.words:
            message["written_call"] = mark(at, "content")
        elif "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"name": mark(at, "tool_calls")}}
                for call in message["tool_calls"]
            ]
    shown = template.render([_message(template, it) for it in marked], document.options)
    for at, name in (place for text, place in marks.items() if text not in shown):
        if name != REASONING or at == len(messages) - 1:
            raise BadRow(
                f"it has the {name} of its {messages[at]['role']!r:.40} message, {_NO_PLACE}"
            )
        # Templates drop the reasoning of earlier turns on purpose.
        if template.fields.isdisjoint(REASONINGS):
            del messages[at][name]
    return [_message(template, message) for message in messages]


def _order_results(messages: list[Message]) -> None:
    """Where a template shows no ids, only its place tells which call a result belongs to."""
    for at, message in enumerate(messages):
        ids = [call.get("id") for call in message.get("tool_calls", ())]
        results = messages[at + 1 : at + 1 + len(ids)]
        if all(it["role"] == "tool" and it.get("tool_call_id", "") in ids for it in results):
            results.sort(key=lambda it: ids.index(it["tool_call_id"]))
            messages[at + 1 : at + 1 + len(ids)] = results


def _message(template: Template, message: Message) -> Message:
    copied, role, words = dict(message), message["role"], template.words
    if (names := _SAME_ROLES.get(role)) and role not in words:
        copied["role"] = next((name for name in names if name in words), names[-1])
    if REASONING in copied:
        name = next((name for name in REASONINGS if name in template.fields), "")
        reasoning = copied.pop(REASONING)
        if name:
            copied[name] = reasoning
        elif "think" in words:  # as for DeepSeek-R1, which has it within the content
            copied["content"] = f"<think>\n{reasoning}\n</think>\n\n{copied['content']}"
        else:
            raise BadRow(f"it has reasoning, {_NO_PLACE}")
    if "tool_calls" not in words and (written := copied.pop("written_call", None)):
        return {"role": "assistant", "content": written}
    if "tool_calls" in copied and "tool_calls" not in words:
        raise BadRow(f"it has tool_calls, {_NO_PLACE}")
    return copied


def _shared_start(text: str, other: str) -> int:
    if text.startswith(other):
        return len(other)
    return next((at for at, letter in enumerate(text) if letter != other[at]), len(text))

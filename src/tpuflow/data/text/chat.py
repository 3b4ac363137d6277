"""Writes out a conversation with a chat template, and finds the assistant's words in it."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tpuflow.core.errors import InputError
from tpuflow.data.formats.contract import BadRow
from tpuflow.data.text.documents import Document
from tpuflow.data.text.messages import REASONING, Message

PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\n' }}{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)
MAX_MESSAGES = 2000
_MARK = "\U0010fffd"
# Templates know one thing by different names. A row's own comes first, and the last is the usual.
_SAME_ROLES = {"developer": ("system",), "tool": ("ipython", "observation", "function", "tool")}
_REASONING_NAMES = (REASONING, "reasoning", "thinking")
_TODAY = datetime.date(2024, 7, 26)  # fixed, so that the same data always gives the same tokens

Span = tuple[int, int]


class Chat:
    def __init__(self, config: Mapping[str, Any]) -> None:
        """`config` is a tokenizer's. Its template is a stranger's code, so it gets a sandbox."""
        source = config.get("chat_template") or PLAIN_TEMPLATE
        self._words = set(re.findall(r"\w+", source))
        self._fields = set(re.findall(r"""(?:\w\.|[\[(]["'])(\w+)""", source))
        # Hugging Face's own tag marks the assistant's words, which are found without it here.
        source = re.sub(r"({%[-+]?\s*)generation(\s*[-+]?%})", r"\1if true\2", source)
        source = re.sub(r"({%[-+]?\s*)endgeneration(\s*[-+]?%})", r"\1endif\2", source)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        names = {key: value for key, value in config.items() if key.endswith("_token") and value}
        names |= {"raise_exception": _refuse, "strftime_now": _TODAY.strftime, "tools": None}
        try:
            self._template = environment.from_string(source, names)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"data.tokenizer: line {error.lineno} of its chat template is wrong: {error}"
            ) from None

    def write(self, document: Document) -> tuple[str, list[Span]]:
        """Templates trim and rewrite messages, so each is found by what changes without it."""
        messages, options = self._translated(document), document.options
        text, spans = self._render(messages, options), []
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and index not in document.unlearnt:
                bare = {"role": "assistant", "content": _MARK}
                marked = [*messages[:index], bare, *messages[index + 1 :]]
                before, found, after = self._render(marked, options).partition(_MARK)
                start, earlier = _shared_start(text, before), messages[:index]
                # What the template adds after its own prompt, as `<think>`, the model must write.
                prompt = self._render(earlier, options, True) if index else ""
                if prompt and text.startswith(prompt) and prompt != self._render(earlier, options):
                    start = min(start, len(prompt))
                stop = len(text) - _shared_start(text[start:][::-1], after[::-1])
                spans += [(start, stop)] if found else []
        return text, spans

    def prompt(self, document: Document) -> str:
        """The text that the assistant's next turn goes on from."""
        return self._render(self._translated(document), document.options, True)

    def _translated(self, document: Document) -> list[Message]:
        """Return the messages in the template's own terms, or refuse what it would leave out."""
        if len(document.messages) > MAX_MESSAGES:
            raise BadRow(f"it has over {MAX_MESSAGES:,} messages")
        if unknown := sorted(document.options.keys() - self._words):
            raise BadRow(f"it has {unknown[0]!r:.40}, which the chat template does not read")
        messages = list(map(self._message, document.messages))
        # Templates drop the reasoning of earlier turns on purpose.
        last = len(messages) - 1
        marks = {
            (at, name): f"{_MARK}{at}.{len(name)}{_MARK}"
            for at, message in enumerate(messages)
            for name in ("content", *_REASONING_NAMES[: 3 * (at == last)])
            if message.get(name)
        }
        marked = [dict(message) for message in messages]
        for (at, name), mark in marks.items():
            marked[at][name] = mark
        shown = self._render(marked, document.options)
        for (at, name), mark in marks.items():
            if mark not in shown:
                role = document.messages[at]["role"]
                raise BadRow(f"the chat template leaves out the {name} of its {role!r:.40} message")
        return messages

    def _message(self, message: Message) -> Message:
        copied, role = dict(message), message["role"]
        if (names := _SAME_ROLES.get(role)) and role not in self._words:
            copied["role"] = next((name for name in names if name in self._words), names[-1])
        if REASONING in copied:
            name = next((name for name in _REASONING_NAMES if name in self._fields), "")
            reasoning = copied.pop(REASONING)
            if name:
                copied[name] = reasoning
            elif "think" in self._words:  # as for DeepSeek-R1, which has it within the content
                copied["content"] = f"<think>\n{reasoning}\n</think>\n\n{copied['content']}"
            else:
                raise BadRow("it has reasoning, for which the chat template has no place")
        if "tool_calls" not in self._words and (written := copied.pop("written_call", None)):
            return {"role": "assistant", "content": written}
        if "tool_calls" in copied and "tool_calls" not in self._words:
            raise BadRow("it has tool_calls, for which the chat template has no place")
        return copied

    def _render(
        self, messages: Sequence[Message], options: Mapping[str, Any], is_prompt: bool = False
    ) -> str:
        try:
            return self._template.render(
                options, messages=list(messages), add_generation_prompt=is_prompt
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise BadRow(f"the chat template refuses it: {error!s:.200}") from None


def _shared_start(text: str, other: str) -> int:
    if text.startswith(other):
        return len(other)
    return next((at for at, letter in enumerate(text) if letter != other[at]), len(text))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)

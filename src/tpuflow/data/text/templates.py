"""Chat templates, rendered as `transformers` renders them."""

import datetime
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tpuflow.core.errors import InputError
from tpuflow.data.formats.contract import BadRow
from tpuflow.data.text.messages import Message

Span = tuple[int, int]

PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\n' }}{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)
# For a model whose own template has no place for tools or reasoning. Calls are written as vLLM's
# parser `hermes` reads them.
CHATML_TEMPLATE = r"""
{%- set has_system = messages[0].role == 'system' %}
{%- if has_system or tools %}
    {{- '<|im_start|>system\n' + (messages[0].content if has_system else '') }}
    {%- if tools %}
        {{- '\n\n' * has_system + '<tools>\n' }}
        {%- for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}
        {{- '</tools>' }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages[1 * has_system:] %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first }}
        {{- '<tool_call>\n' }}
        {{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
        {{- '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}
""".strip()
_OPENS, _CLOSES = "\U0010fffb", "\U0010fffc"
_TAG = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")
_TODAY = datetime.date(2024, 7, 26)  # fixed, so that the same data always gives the same tokens


class Template:
    """It is a stranger's code, so it gets a sandbox."""

    def __init__(self, source: str, tokens: Mapping[str, Any]) -> None:
        code = re.sub(r"{#.*?#}", "", source, flags=re.DOTALL)
        self.words = set(re.findall(r"\w+", code))
        self.fields = set(re.findall(r"""(?:\w\.|[\[(]["'])(\w+)""", code))
        self._has_tags = bool(_TAG.search(code))
        source = _TAG.sub(lambda it: f"{it[1]}print _tags[{int(bool(it[2]))}]{it[3]}", source)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        names = {**tokens, "raise_exception": _refuse, "strftime_now": _TODAY.strftime}
        names |= {"tools": None, "documents": None, "_tags": ("", "")}
        try:
            self._compiled = environment.from_string(source, names)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"data.chat_template: line {error.lineno} of the template is wrong: {error}"
            ) from None

    def render(
        self, messages: Sequence[Message], options: Mapping[str, Any], is_prompt: bool = False
    ) -> str:
        try:
            return self._compiled.render(
                options, messages=list(messages), add_generation_prompt=is_prompt
            )
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise BadRow(f"the chat template refuses it: {error!s:.200}") from None

    def tagged(
        self, text: str, messages: Sequence[Message], options: Mapping[str, Any]
    ) -> list[Span]:
        """The spans of the rendered `text` that Hugging Face's tag `generation` marks."""
        if not self._has_tags:
            return []
        marked = self.render(messages, {**options, "_tags": (_OPENS, _CLOSES)})
        pieces = re.split(f"[{_OPENS}{_CLOSES}]", marked)
        if "".join(pieces) != text:
            return []
        ends = list(itertools.accumulate(map(len, pieces)))
        return list(zip(ends[::2], ends[1::2], strict=False))


def with_defaults(source: str, defaults: Mapping[str, Any]) -> str:
    """Give variables a default within the template, so that an export is prompted as trained."""
    words = Template(source, {}).words
    for name in defaults:
        if name not in words or not name.isidentifier():
            raise InputError(
                f"data.chat_template_kwargs: the template does not read {name!r:.80}. Remove it."
            )
    lines = (
        f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {value!r} %}}"
        "{% endif %}\n"
        for name, value in defaults.items()
    )
    return "".join(lines) + source


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)

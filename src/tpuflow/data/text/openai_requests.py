"""Reads a line of an input file of OpenAI's batch API: its prompt, and its own options."""

import json
from typing import Any, NamedTuple

from pydantic import ValidationError

from tpuflow.config.settings import PredictSettings
from tpuflow.data.formats.contract import BadRow
from tpuflow.data.text.grammar import schema_fault
from tpuflow.data.text.messages import decoded, text_of

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
# Its names for what `predict` has too. The last two are those of vLLM's batch files.
_OPTIONS = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}
_OPTIONS |= {"n": "samples", "top_logprobs": "logprobs"}
_OPTIONS |= {
    it: it for it in ("temperature", "top_p", "stop", "seed", "top_k", "repetition_penalty")
}
_OF_CHAT = ("messages", "tools", "chat_template_kwargs")
# These ask nothing of the answer.
_LABELS = ("model", "user", "metadata", "store", "service_tier", "prompt_cache_key")
# With these values, options that are not implemented ask for nothing.
_PLAIN: dict[str, Any] = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}
_PLAIN |= {
    "stream": False,
    "echo": False,
    "best_of": 1,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}


class RowRequest(NamedTuple):
    url: str
    options: dict[str, Any]  # under the names of `predict`

    def applied(self, predict: PredictSettings) -> PredictSettings:
        checked = PredictSettings.model_validate(self.options)
        return predict.model_copy(update={name: getattr(checked, name) for name in self.options})


def is_request(fields: dict[str, Any]) -> bool:
    body = fields.get("body")
    asks = isinstance(body, dict) and bool({"messages", "prompt"} & body.keys())
    return asks or {"custom_id", "url", "body"} <= fields.keys()


def custom_id(fields: dict[str, Any]) -> str:
    """As it is written, for answers are joined to their requests by it."""
    if not (name := text_of(fields.get("custom_id", ""))):
        raise BadRow("it has no custom_id")
    return name.encode(errors="backslashreplace").decode()


def read_request(fields: dict[str, Any]) -> tuple[dict[str, Any], RowRequest]:
    """Return a record with its prompt, and the rest."""
    given = decoded(fields["body"], dict, "body")
    body = {name: value for name, value in given.items() if value is not None}
    url = fields.get("url", CHAT if "messages" in body else COMPLETION)
    url = f"/v1{url}" if f"/v1{url}" in (CHAT, COMPLETION) else url  # as Azure has them
    if url not in (CHAT, COMPLETION):
        raise BadRow(f"its url is {url!r:.60}, and only {CHAT} and {COMPLETION} are answered")
    options: dict[str, Any]
    if url == CHAT:
        record = {name: body.pop(name) for name in _OF_CHAT if name in body}
        if not isinstance(messages := record.get("messages"), list) or not messages:
            raise BadRow("its body has no list of messages")
        if isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant":
            raise BadRow("its last message is the assistant's, which cannot be gone on with")
        options = {"logprobs": 0} if body.pop("logprobs", False) else {}
        if not options and body.pop("top_logprobs", 0):
            raise BadRow("its top_logprobs needs logprobs to be true")
        for name in () if record.get("tools") else ("tool_choice", "parallel_tool_calls"):
            if body.get(name) in ("none", False):
                del body[name]
    else:
        prompt = body.pop("prompt", None)
        prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
        if not isinstance(prompt, str):
            raise BadRow("its body needs one text as its prompt")
        record = {"text": prompt}
        options = {"logprobs": body.pop("logprobs")} if "logprobs" in body else {}
    if "response_format" in body:
        options["json_schema"] = _schema_in(body.pop("response_format"))
    for name, value in body.items():
        if name in _OPTIONS:
            options[_OPTIONS[name]] = value
        elif name not in _LABELS and (name not in _PLAIN or value != _PLAIN[name]):
            raise BadRow(f"its body sets {name!s:.60}, which is not implemented")
    return record, RowRequest(url, _checked(options))


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    if type(options.get("seed")) is int:
        options["seed"] %= 2**32
    if options.get("top_k") in (0, -1):
        options["top_k"] = None
    if options.get("top_p") == 0:
        options |= {"top_p": 1, "top_k": 1}
    try:
        PredictSettings.model_validate(options)
    except ValidationError as error:
        ours, why = (found := error.errors()[0])["loc"][0], found["msg"].removeprefix("Input ")
        name = next((theirs for theirs, it in _OPTIONS.items() if it == ours), ours)
        raise BadRow(f"its {name} is wrong: {why}") from None
    return options


def _schema_in(asked: Any) -> str:
    kind = asked.get("type") if isinstance(asked, dict) else None
    if kind in ("text", "json_object"):
        return json.dumps({"type": "object"}) * (kind == "json_object")
    named = asked.get("json_schema") if kind == "json_schema" else None
    if not isinstance(named, dict) or not isinstance(named.get("schema"), dict):
        raise BadRow("its response_format is not text, json_object, or json_schema with a schema")
    if fault := schema_fault(schema := json.dumps(named["schema"])):
        raise BadRow(f"its JSON schema cannot be used: {fault}")
    return schema

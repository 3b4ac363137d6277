"""Results as the lines of an output file of OpenAI's batch API."""

import hashlib
import json
import time
from typing import Any

import pyarrow as pa

from tpuflow.core.schema import ERROR, ID, REQUEST
from tpuflow.data.text.openai_requests import CHAT
from tpuflow.inference.generation.sequences import Sequence
from tpuflow.inference.generation.vocabulary import Vocabulary

_LOWEST = -9999.0  # OpenAI's log-probability of what cannot be


def results(
    rows: pa.Table, samples: list[list[Sequence]], vocabulary: Vocabulary, model: str
) -> pa.Table:
    lines: dict[str, list[Any]] = {"id": [], "custom_id": [], "response": [], "error": []}
    columns = (rows[name].to_pylist() for name in (ID, ERROR, REQUEST))
    for name, error, request, sequences in zip(*columns, samples, strict=True):
        error = error or next(filter(None, (it.error for it in sequences)), None)
        digest, response = hashlib.blake2b(name.encode(), digest_size=12).hexdigest(), None
        if not error:
            is_chat = not request or json.loads(request)["url"] == CHAT
            body = {"id": f"{'chat' * is_chat}cmpl-{digest}", "model": model}
            body |= _body(sequences, vocabulary, is_chat)
            response = {"status_code": 200, "request_id": digest, "body": body}
        lines["id"].append(f"batch_req_{digest}")
        lines["custom_id"].append(name)
        lines["response"].append(json.dumps(response))
        lines["error"].append(error and {"code": "invalid_request", "message": error})
    # The two endpoints answer in different shapes, which no one type of column holds.
    return pa.table(lines | {"response": pa.array(lines["response"], pa.json_())})


def _body(sequences: list[Sequence], vocabulary: Vocabulary, is_chat: bool) -> dict[str, Any]:
    def choice(index: int, sequence: Sequence) -> dict[str, Any]:
        text, logprobs = vocabulary.answer(sequence), None
        if tokens := vocabulary.logprobs(sequence):
            logprobs = _of_chat(tokens, vocabulary) if is_chat else _of_completion(tokens)
        said = {"message": {"role": "assistant", "content": text}} if is_chat else {"text": text}
        return {"index": index, **said, "logprobs": logprobs, "finish_reason": sequence.finish}

    read, written = len(sequences[0].request.prompt), sum(len(it.new) for it in sequences)
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "choices": [choice(*each) for each in enumerate(sequences)],
        "usage": usage,
    }


def _of_chat(tokens: list[dict[str, Any]], vocabulary: Vocabulary) -> dict[str, Any]:
    def entry(it: dict[str, Any]) -> dict[str, Any]:
        content = list(vocabulary.bytes_of(it["token_id"]))
        return {"token": it["token"], "logprob": max(it["logprob"], _LOWEST), "bytes": content}

    return {"content": [entry(it) | {"top_logprobs": list(map(entry, it["top"]))} for it in tokens]}


def _of_completion(tokens: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "tokens": [it["token"] for it in tokens],
        "token_logprobs": [max(it["logprob"], _LOWEST) for it in tokens],
        "top_logprobs": [
            {other["token"]: max(other["logprob"], _LOWEST) for other in reversed(it["top"])}
            for it in tokens
        ],
    }

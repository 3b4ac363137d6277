"""Turns rows into prompts. A response that a row already has becomes its label."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from tpuflow.config.settings import DataSettings
from tpuflow.core.columns import to_arrow
from tpuflow.core.schema import ERROR, ID, LABEL, REQUEST, TEXT, Column, input_column
from tpuflow.data.formats.contract import BadRow, Batch
from tpuflow.data.sources.contract import Facts, Rows
from tpuflow.data.splitting.keys import Key, Keys
from tpuflow.data.table.kept import kept_columns
from tpuflow.data.text.chat_tokenizer import ChatTokenizer
from tpuflow.data.text.documents import document_of, id_of
from tpuflow.data.text.grammar import tokenizer_fault
from tpuflow.data.text.messages import fields_of
from tpuflow.data.text.openai_requests import custom_id, is_request, read_request
from tpuflow.data.text.records import records_of


def prompt_rows(
    batch: Batch,
    path: str,
    data: DataSettings,
    tokenizer: ChatTokenizer,
    column: Column,
    kept: pa.Schema,
) -> Rows:
    count, errors, facts = len(batch), dict(batch.errors), Facts()
    ids, labels = list[str](), list[str | None]([None] * count)
    prompts = list[np.ndarray | None]([None] * count)
    requests = list[str | None]([None] * count)
    for at, record in enumerate(records_of(batch)):
        ids.append(id_of(record, data) or f"{path}:{batch.first + at}")
        try:
            if at not in errors:
                own: dict[str, Any] = {}
                if not data.text and is_request(fields := fields_of(record)):
                    ids[at] = id_of(record, data) or custom_id(fields)
                    record, request = read_request(fields)
                    requests[at], own = json.dumps(request._asdict()), request.options
                if own.get("json_schema") and (fault := tokenizer_fault(tokenizer.content)):
                    raise BadRow(f"its response_format cannot be used, for {fault}")
                document = document_of(record, ids[at], data, is_prompt=True)
                if column.kind == "prompt":
                    tokens = tokenizer.prompt(document, column.heals)
                else:
                    tokens = tokenizer.passage(
                        document, column.size * column.is_cut, column.cuts_left
                    )
                # Its own limit decides the room, and is held to the model's when it generates.
                has_own_room = column.kind == "prompt" and "max_new_tokens" in own
                labels[at], prompts[at] = document.answer, _checked(tokens, column, has_own_room)
        except BadRow as error:
            errors[at] = str(error)
    passed = kept_columns(kept, batch.columns(), count, facts) if kept.names else {}
    texts = {ID: ids, LABEL: labels, ERROR: list(map(errors.get, range(count)))}
    texts[REQUEST] = requests
    table = {name: pa.array(values, pa.string()) for name, values in texts.items()}
    table |= {input_column(TEXT): to_arrow(prompts, column), **passed}
    return Rows(pa.table(table), Keys.of([Key()] * count), facts)


def _checked(tokens: list[int], column: Column, has_own_room: bool) -> np.ndarray:
    if not tokens:
        raise BadRow("it has no token")
    if len(tokens) > column.size and not has_own_room:
        fix = "shorten it" + ", or lower predict.max_new_tokens" * (column.kind == "prompt")
        raise BadRow(
            f"it has {len(tokens):,} tokens, and the model has room for {column.size:,} ({fix})"
        )
    return np.array(tokens, np.int32)

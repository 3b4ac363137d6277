"""The Open Inference (v2) protocol over REST, with its binary extension. A tensor is a column."""

import functools
from typing import Any

import pyarrow as pa
from starlette.responses import Response

from tpuflow.core.errors import InputError
from tpuflow.core.schema import Column
from tpuflow.data.formats.contract import plain_name
from tpuflow.serving import tensors
from tpuflow.serving.protocol import Call, Received, an_object, as_json, json_reply, parsed
from tpuflow.serving.version import Version

JSON_LENGTH = "Inference-Header-Content-Length"


def call(received: Received) -> Call:
    body, version = received.body, received.version
    length = received.headers.get(JSON_LENGTH, str(len(body)))
    if not (length.isdecimal() and len(length) < 12 and int(length) <= len(body)):
        raise InputError(f"{JSON_LENGTH} must be the number of the body's bytes that are JSON.")
    document = parsed(body[: int(length)], ("inputs", "outputs", "id", "parameters", "model_name"))
    if not isinstance(inputs := document.get("inputs"), list) or not inputs:
        raise InputError("`inputs` must be a list of tensors, one for each column.")
    rest, columns = memoryview(body)[int(length) :], dict[str, list[Any]]()
    for tensor in inputs:
        name, values, rest = tensors.read(tensor, rest, version.check_rows)
        if plain_name(name) in map(plain_name, columns):
            raise InputError(f"Two inputs are called {name!r:.80}. Send each once.")
        columns[name] = values
    if rest:
        raise InputError(f"The body has {len(rest):,} bytes that belong to no input.")
    if len(counts := set(map(len, columns.values()))) > 1:
        raise InputError(
            f"The inputs have {min(counts):,} to {max(counts):,} rows. Make them equal."
        )
    about: dict[str, Any] = {"model_name": received.model, "model_version": version.name}
    about["parameters"] = {"model_version": version.name}  # which KServe's client does pass on
    about |= {"id": str(document["id"])} if document.get("id") is not None else {}
    reply = functools.partial(_reply, about, _asked(document, version), version.example.schema)
    # Clients give the only input of a model such names as input-0.
    if len(columns) == 1 and version.takes_bare_values and not version.row.processor:
        columns = dict(zip(version.fields, columns.values(), strict=False))
    rows = zip(*columns.values(), strict=True)
    records = [dict(zip(columns, row, strict=True)) for row in rows]
    return Call(list(map(_nested, records)) if version.row.processor else records, reply)


def _nested(record: dict[str, Any]) -> dict[str, Any]:
    """A user's processor gets `a.b` within the object `a`, as JSON would have it."""
    nested: dict[str, Any] = {}
    for name, value in sorted(record.items(), key=lambda it: it[0]):
        place, (*parents, last) = nested, name.split(".")
        for parent in parents:
            if not isinstance(place := place.setdefault(parent, {}), dict):
                raise InputError(f"The input {name!r:.80} lies within another. Send one of them.")
        place[last] = value
    return nested


def metadata(model: str, version: Version) -> dict[str, Any]:
    example = version.example
    outputs = (tensors.written(it.name, example[it.name], it.type)[0] for it in example.schema)
    fields = {} if version.row.processor else version.fields  # which only its code knows
    return {
        "name": model,
        "versions": [version.name],
        "platform": "tpuflow",
        "inputs": [_described(name, column, version) for name, column in fields.items()],
        "outputs": [it | {"shape": [-1, *it["shape"][1:]]} for it in outputs],
    }


def _described(name: str, column: Column, version: Version) -> dict[str, Any]:
    is_number = column.kind == "numbers" and (name in column.names or not column.names)
    if version.table and name in version.table.columns:  # a bare 5 may mean 5% or 500%
        is_number &= version.table.columns[name].unit != "%"
    shape = [-1, *column.shape] if is_number and not column.names else [-1]
    return {"name": name, "datatype": "FP64" if is_number else "BYTES", "shape": shape}


def _asked(document: dict[str, Any], version: Version) -> dict[str, bool]:
    """Return the outputs to give, each with whether it is to be binary."""
    known, given = version.example.column_names, document.get("outputs") or []
    hints = ("binary_data_output", "content_type")
    usual = bool(an_object(document.get("parameters") or {}, "`parameters`", hints).get(hints[0]))
    asked = {}
    for output in given if isinstance(given, list) else [given]:
        if (
            name := an_object(output, "An output", ("name", "parameters")).get("name")
        ) not in known:
            raise InputError(f"There is no output {name!r:.80}. There are {', '.join(known)}.")
        own = an_object(output.get("parameters") or {}, "An output's parameters", ["binary_data"])
        asked[str(name)] = bool(own.get("binary_data", usual))
    return asked or dict.fromkeys(known, usual)


def _reply(
    about: dict[str, Any], asked: dict[str, bool], declared: pa.Schema, results: pa.Table
) -> Response:
    outputs, raw = [], []
    for name, is_binary in asked.items():
        output, values = tensors.written(name, results[name], declared.field(name).type)
        if is_binary:
            raw.append(tensors.as_bytes(values, output["datatype"]))
            output["parameters"] = output.get("parameters", {}) | {"binary_data_size": len(raw[-1])}
        outputs.append(output if is_binary else output | {"data": values})
    if not raw:
        return json_reply(about | {"outputs": outputs})
    head = as_json(about | {"outputs": outputs})
    headers = {JSON_LENGTH: str(len(head))}
    return Response(b"".join([head, *raw]), headers=headers, media_type="application/octet-stream")

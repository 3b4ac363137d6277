"""What each protocol offers the server, and the JSON that they share."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from starlette.responses import Response

from tpuflow.core.errors import InputError
from tpuflow.serving.version import Version


class Call(NamedTuple):
    """A request that has been parsed."""

    instances: Sequence[Any]
    reply: Callable[[pa.Table], Response]  # from their results


class Received(NamedTuple):
    body: bytes
    headers: Mapping[str, str]
    model: str  # its name in the routes
    version: Version


Protocol = Callable[[Received], Call]


def parsed(body: bytes, fields: Collection[str]) -> dict[str, Any]:
    try:
        document = json.loads(body)
    except ValueError as error:
        raise InputError(f"The body is not JSON ({error!s:.120}).") from None
    return an_object(document, "The body", fields)


def an_object(value: Any, what: str, fields: Collection[str]) -> dict[str, Any]:
    known = ", ".join(f"`{name}`" for name in fields) or "none"
    if not isinstance(value, dict):
        raise InputError(f"{what} must be a JSON object. Its fields are {known}.")
    for name in value.keys() - set(fields):
        raise InputError(f"{what} has the unknown field {name!r:.80}. Its fields are {known}.")
    return value


def as_json(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":"), default=str).encode()


def json_reply(document: Any, status: int = 200) -> Response:
    return Response(as_json(document), status, media_type="application/json")

"""KServe's v1 protocol and Vertex AI's: `instances` in, and `predictions` out."""

from collections.abc import Mapping
from typing import Any

from tpuflow.core.errors import InputError
from tpuflow.inference.writing import json_rows
from tpuflow.serving.protocol import Call, Received, an_object, json_reply, parsed


def kserve_v1(received: Received) -> Call:
    return _call(received, _about(received))


def vertex(received: Received) -> Call:
    """Beside the predictions, an endpoint passes on `metadata` alone."""
    return _call(received, {"metadata": _about(received)})


def _about(received: Received) -> dict[str, str]:
    return {"model_name": received.model, "model_version": received.version.name}


def _call(received: Received, about: Mapping[str, Any]) -> Call:
    document = parsed(received.body, ("instances", "parameters"))
    an_object(document.get("parameters") or {}, "`parameters`", ())
    if not isinstance(instances := document.get("instances"), list):
        raise InputError('The body must have a list of rows, as in {"instances": [{"age": 41}]}.')
    return Call(instances, lambda it: json_reply({"predictions": list(json_rows(it)), **about}))

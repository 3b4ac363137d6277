"""Recovers what was typed into Kubeflow's run form.

On the way to a step, Kubernetes expands `$$` and `$(NAME)` in a parameter, and Argo expands its
`{{variables}}`. The run's Argo workflow still holds the text as it was typed.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

_EXPANDED = re.compile(r"\$+(?:\([^)]*\))?|\{\{.*?\}\}")


def as_typed(received: Mapping[str, Any], workflow: Mapping[str, Any]) -> dict[str, Any]:
    typed = _parameters(workflow) if workflow else {}
    return {
        name: typed[name] if _may_become(typed.get(name), value) else value
        for name, value in received.items()
    }


def _parameters(workflow: Mapping[str, Any]) -> dict[str, Any]:
    """KFP hands the run's parameters to its first driver, as one argument."""
    for template in workflow["spec"]["templates"]:
        for task in template.get("dag", {}).get("tasks", ()):
            for argument in task.get("arguments", {}).get("parameters", ()):
                if argument["name"] == "runtime-config":
                    return json.loads(argument["value"]).get("parameterValues", {})
    return {}


def _may_become(typed: Any, received: Any) -> bool:
    """A pipeline of the user's own may have a parameter of the same name for another purpose."""
    if not (isinstance(typed, str) and isinstance(received, str)):
        return False
    first, *others = _EXPANDED.split(typed)
    if not others or not received.startswith(first):
        return False
    rest = received.removeprefix(first)
    for piece in others[:-1]:
        if piece not in rest:
            return False
        rest = rest[rest.index(piece) + len(piece) :]
    return rest.endswith(others[-1])

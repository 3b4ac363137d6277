"""The logical axes of a model's weights, from Flax's metadata."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from tpuflow.models.linen import Linen
from tpuflow.parallel.sharding import AXIS_RULES, ROWS, STACKED, WHOLE_AXES

Axes = tuple[str | None, ...]
_FIELDS = ("axes", "out_sharding", "sharding_names")  # Flax has renamed its own


def rules_of(module: nnx.Module) -> dict[str, Any]:
    """Those in which a model maps names of its own to tpuflow's."""
    definition = module.definition() if isinstance(module, Linen) else module
    return dict(getattr(definition, "sharding_rules", None) or {})


def axes_of(variable: nnx.Variable, rules: Mapping[str, Any]) -> Axes | None:
    metadata = variable.get_metadata()
    if not (given := next(filter(None, map(metadata.get, _FIELDS)), None)):
        return None
    rules = dict(metadata.get("sharding_rules") or ()) | dict(rules)
    names = [_one_name(rules.get(name, name)) for name in getattr(given, "spec", given)]
    # Stacking layers with `vmap` or `scan` adds a dimension, and need not name it.
    return (STACKED,) * (variable.get_value().ndim - len(names)) + tuple(names)


def unknown_in(axes: Axes | None) -> list[str]:
    known = {None, ROWS, STACKED, *AXIS_RULES, *WHOLE_AXES}
    return [str(name) for name in axes or () if name not in known]


def _one_name(entry: Any) -> str | None:
    """Of several mesh axes `tensor` is kept, and `fsdp` then takes another dimension."""
    if not isinstance(entry, tuple | list):
        return entry
    return min(entry, key=lambda name: AXIS_RULES.get(name) != "tensor", default=None)

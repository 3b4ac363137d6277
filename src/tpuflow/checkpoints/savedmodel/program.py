"""What a model computes for one row, as a flat list of JAX primitives.

JAX itself computes whatever does not depend on the row, such as a layer's slice of the stacked
weights. So few kinds of primitive are left for TensorFlow.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from tpuflow.models.contracts import Arrays

# These only wrap a function, to name it or to say how it is differentiated.
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")


@dataclass(frozen=True, eq=False)
class Value:
    """An array that depends on the row. Any other operand is a constant."""

    shape: tuple[int, ...]
    dtype: Any


class Step(NamedTuple):
    primitive: str
    params: Mapping[str, Any]
    operands: Sequence[Any]
    results: Sequence[Value]


class Program(NamedTuple):
    inputs: dict[str, Value]
    steps: list[Step]
    outputs: Arrays


def trace(function: Callable[[Any, Arrays], Arrays], weights: Any, row: Arrays) -> Program:
    """`row` is a batch of one."""
    with jax.disable_jit():  # which unrolls `scan`
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(weights, row)
    inputs = {name: Value(it.shape, it.dtype) for name, it in row.items()}
    outputs = _inline(closed, jax.tree.leaves((weights, inputs)), steps := list[Step]())
    return Program(
        inputs, _needed(steps, outputs), jax.tree.unflatten(jax.tree.structure(shapes), outputs)
    )


def _inline(closed: Any, arguments: Sequence[Any], steps: list[Step]) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    known |= zip(jaxpr.invars, arguments, strict=True)

    def read(atom: Any) -> Any:
        return np.asarray(atom.val, atom.aval.dtype) if hasattr(atom, "val") else known[atom]

    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        operands = list(map(read, equation.invars))
        if primitive.name in _CALLS:
            results = _inline(params.get("jaxpr") or params["call_jaxpr"], operands, steps)
        elif any(isinstance(it, Value) for it in operands):
            results = [Value(it.aval.shape, it.aval.dtype) for it in equation.outvars]
            steps.append(Step(primitive.name, params, operands, results))
        else:
            found = primitive.bind(*operands, **params)
            results = found if primitive.multiple_results else [found]
        known |= zip(equation.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))


def _needed(steps: Sequence[Step], outputs: Sequence[Any]) -> list[Step]:
    wanted, kept = set(map(id, outputs)), []
    for step in reversed(steps):
        if not wanted.isdisjoint(map(id, step.results)):
            wanted.update(map(id, step.operands))
            kept.append(step)
    return kept[::-1]

"""Builds any model, built-in or not: its constructor gets what it asks for by name."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
from flax import linen, nnx

from tpuflow.core.schema import TEXT
from tpuflow.models import blocks
from tpuflow.models.calling import Bound
from tpuflow.models.contracts import ModelConfig, Signature
from tpuflow.models.linen import Linen
from tpuflow.models.runtime import Runtime
from tpuflow.models.tasks.base import Task


def build(
    kind: type,
    config: ModelConfig,
    task: Task,
    dtype: Any,
    runtime: Runtime,
    rngs: nnx.Rngs,
    bind: Callable[[nnx.Module, jax.Array], Bound],
) -> nnx.Module:
    """`bind` serves to run the task, from which a Linen module learns its shapes."""
    offered = _of_data(task.signature) | {"dtype": dtype, "runtime": runtime, "rngs": rngs}
    options = {name: _hashable(value) for name, value in (config.model_extra or {}).items()}
    if config.model_extra is None:
        offered["config"] = config
    else:
        rngs.dropout()  # passed over, for a seed must give the same weights in every version
    if "max_length" in options and "vocabulary" in offered:  # which the class need not take
        offered["max_length"] = options.pop("max_length")
    arguments = {name: offered[name] for name in parameters_of(kind) if name in offered} | options
    if issubclass(kind, linen.Module):
        held = Linen(kind, arguments, runtime)
        held.initialize(rngs.params(), functools.partial(_use, held, task, runtime, bind))
        return held
    with nnx.use_eager_sharding(False):  # for the engine places weights, by the same metadata
        module: Any = kind(**arguments)
    # Flax takes a bare array for a constant while it is being traced, and so would lose it.
    for _, part in list(nnx.iter_modules(module)):
        for name, value in list(vars(part).items()):
            if isinstance(value, jax.Array):
                setattr(part, name, nnx.data(value))
    if not getattr(kind, "uses_runtime", False):
        blocks.attach(module, runtime)
    return module


def parameters_of(kind: Any) -> dict[str, inspect.Parameter]:
    return dict(list(inspect.signature(kind.__init__).parameters.items())[1:])


def _of_data(signature: Signature) -> dict[str, Any]:
    offered: dict[str, Any] = {"signature": signature}
    offered |= dict.fromkeys(("outputs", "num_classes"), signature.outputs)
    if signature.shapes:
        main = next(iter(signature.shapes.values()))
        offered |= {"input_shape": main, "input_shapes": _Shapes(signature.shapes)}
        offered |= dict.fromkeys(("inputs", "in_features"), math.prod(main))
    if (text := signature.inputs.get(TEXT)) and text.tokenizer:
        offered |= dict.fromkeys(("vocabulary", "vocab_size"), text.vocabulary)
    return offered


def _use(held: Linen, task: Task, runtime: Runtime, bind: Callable[..., Bound]) -> None:
    key, rows = jax.random.key(0), runtime.mesh.size if runtime.mesh else 1
    task.outputs(bind(held, key), task.for_training(task.example(2 * rows), key))


class _Shapes(dict[str, tuple[int, ...]]):
    """Flax wants a module's plain attributes to be hashable."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value

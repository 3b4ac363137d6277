"""Does for a plain module what one with `uses_runtime` does for itself.

Its layers' outputs stay split by row, or the compiler might gather the batch in place of a weight.
And its repeated block is rematerialised.
"""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from tpuflow.models.runtime import Runtime

Path = tuple[Any, ...]
_HAS_BLOCKS = "_tpuflow_has_blocks"


def block_of(classes: Mapping[Path, str], sizes: Mapping[Path, int]) -> str:
    """Name the class that is the repeated block, from each module's class and each weight's size.

    It is the commonest of those that have layers within them and a fair share of the weights.
    """
    parents = {path[:end] for path in classes for end in range(1, len(path))} & classes.keys()
    counts = collections.Counter(classes[path] for path in parents)
    depths = {classes[path]: len(path) for path in sorted(parents, key=len)}
    weights = collections.Counter[str]()
    for path, size in sizes.items():
        holders = {classes[path[:end]] for end in range(len(path)) if path[:end] in parents}
        weights.update(dict.fromkeys(holders, size))
    heavy = [name for name in weights if 3 * weights[name] >= max(weights.values())]
    common = [name for name in heavy if counts[name] == max(map(counts.__getitem__, heavy))]
    # A scanned block is there once, and holds nearly all the weights of the module around it.
    most = max(map(weights.__getitem__, common), default=0)
    return max((n for n in common if weights[n] >= 0.8 * most), key=depths.__getitem__, default="")


def mark(module: nnx.Module, block: str) -> None:
    setattr(module, _HAS_BLOCKS, bool(block))


def is_one_block(module: nnx.Module) -> bool:
    """Whether it can only be rematerialised as a whole."""
    return not getattr(module, _HAS_BLOCKS, True)


def attach(module: nnx.Module, runtime: Runtime) -> None:
    """Give each layer of an NNX module a subclass whose call follows the runtime."""
    layers = {path: part for path, part in nnx.iter_modules(module) if path and callable(part)}
    params = nnx.to_flat_state(nnx.state(module, nnx.Param))
    sizes = {path: sum(leaf.size for leaf in jax.tree.leaves(found)) for path, found in params}
    block = block_of({path: type(part).__qualname__ for path, part in layers.items()}, sizes)
    mark(module, block)
    holders = {path[:end] for path in sizes for end in range(len(path))}
    for path, part in layers.items() if runtime.is_split or runtime.remat != "none" else ():
        if path in holders:
            kind: Any = type(part)
            following = _following(kind, runtime, kind.__qualname__ == block)
            object.__setattr__(part, "__class__", following)


def rematerialized_call(
    runtime: Runtime, run: Callable[..., Any], module: nnx.Module, args: Any, kwargs: Any
) -> Any:
    """Only what has state is passed through `remat`, so that a flag stays a Python value."""
    given = dict(enumerate(args)) | kwargs
    stateful = {
        str(n): v for n, v in given.items() if isinstance(v, nnx.Module | nnx.Rngs | nnx.RngStream)
    }

    def inner(module: nnx.Module, stateful: dict[str, Any]) -> Any:
        now = {n: stateful.get(str(n), value) for n, value in given.items()}
        return run(module, *(now[n] for n in range(len(args))), **{n: now[n] for n in kwargs})

    return runtime.rematerialized(inner, nnx.remat)(module, stateful)


@functools.cache
def _following(kind: Any, runtime: Runtime, is_block: bool) -> type:
    @functools.wraps(kind.__call__)
    def run(self: nnx.Module, *args: Any, **kwargs: Any) -> Any:
        if is_block:
            return runtime.by_row(rematerialized_call(runtime, kind.__call__, self, args, kwargs))
        return runtime.by_row(kind.__call__(self, *args, **kwargs))

    is_pytree = getattr(kind, "_pytree__is_pytree", True)
    return type(kind)(kind.__name__, (kind,), {"__call__": run}, pytree=is_pytree)

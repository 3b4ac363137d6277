"""Holds a Linen module's variables as NNX holds its own, each under its whole path."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import linen, nnx, traverse_util

from tpuflow.models import blocks
from tpuflow.models.runtime import Runtime

_PASSING = ("intermediates", "losses")  # collections that are no part of a model's state


class Linen(nnx.Module):
    def __init__(self, kind: type, arguments: dict[str, Any], runtime: Runtime) -> None:
        self.definition, self.runtime = functools.partial(kind, **arguments), runtime
        self.is_manual = getattr(kind, "uses_runtime", False)
        self.paths: tuple[tuple[str, ...], ...] = ()
        self.block = ""
        self.initializer: Callable[..., Any] | None = None

    def initialize(self, key: jax.Array, use: Callable[[], object]) -> None:
        """Linen makes variables as it runs, so `use` must call every method that has some."""
        classes = dict[blocks.Path, str]()

        def note(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if context.module.scope is not None:
                classes[context.module.path] = type(context.module).__qualname__
            return proceed(*args, **kwargs)

        def first_call(name: str, args: Any, kwargs: Any) -> Any:
            with linen.intercept_methods(note):
                result, made = self.definition().init_with_output(key, *args, method=name, **kwargs)
            for path, value in traverse_util.flatten_dict(made).items():
                if path not in self.paths and path[0] not in _PASSING:
                    self._add(path, value)
            return result

        self.initializer = first_call
        use()
        self.initializer = None
        sizes = {p[1:]: self._held(p).get_value().size for p in self.paths if p[0] == "params"}
        if not self.is_manual:
            self.block = blocks.block_of(classes, sizes)
            blocks.mark(self, self.block)

    def apply(self, name: str, key: jax.Array | None, args: Any, kwargs: Any) -> Any:
        """Only training, which has a key, changes the variables."""
        if self.initializer:
            return self.initializer(name, args, kwargs)
        flat = {path: self._held(path).get_value() for path in self.paths}
        with linen.intercept_methods(functools.partial(self._follow_runtime, set())):
            result, changed = self.definition().apply(
                traverse_util.unflatten_dict(flat),
                *args,
                method=name,
                rngs=key,  # every stream falls back on this one
                mutable=sorted({path[0] for path in flat} - {"params"}),
                **kwargs,
            )
        for path, value in traverse_util.flatten_dict(linen.meta.unbox(changed)).items():
            if key is not None:
                self._held(path).set_value(value)
        return result

    def _held(self, path: tuple[str, ...]) -> nnx.Variable:
        return getattr(self, ".".join(path))

    def _add(self, path: tuple[str, ...], value: Any) -> None:
        kind = nnx.Param if path[0] == "params" else nnx.Variable
        if isinstance(value, linen.Partitioned):
            rules = tuple(getattr(value, "rules", None) or ())
            held = kind(value.value, axes=tuple(value.names), sharding_rules=rules)
        else:
            held = kind(linen.meta.unbox(value))
        setattr(self, ".".join(path), held)
        self.paths += (path,)

    def _follow_runtime(
        self, inside: set[Any], proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any
    ) -> Any:
        layer = context.module
        if self.is_manual or context.method_name != "__call__" or not layer.path:
            return proceed(*args, **kwargs)
        is_block = type(layer).__qualname__ == self.block and layer.path not in inside
        if not is_block or self.runtime.remat == "none":
            return self.runtime.by_row(proceed(*args, **kwargs))
        inside.add(layer.path)  # for Linen's remat calls a copy of it, which comes here again
        result = self.runtime.rematerialized(lambda it: it(*args, **kwargs), linen.remat)(layer)
        inside.remove(layer.path)
        return result

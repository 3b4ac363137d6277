"""How every model is called: its main input first, and all else by name."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from tpuflow.core.errors import InputError
from tpuflow.models.blocks import is_one_block, rematerialized_call
from tpuflow.models.contracts import MASK, Arrays
from tpuflow.models.linen import Linen
from tpuflow.models.runtime import Runtime

# The parameters that tell a call whether it is training, with their value if it is.
MODES = {"train": True, "training": True, "is_training": True}
MODES |= {"deterministic": False, "use_running_average": False}
_CALLS = 0xCA11  # keeps the keys of calls apart from those of the module's own streams


class Bound:
    """A module with its weights. Its methods are told the mode, and given random keys."""

    def __init__(
        self,
        module: Any,
        runtime: Runtime,
        key: jax.Array | None,
        frozen: Mapping[str, "Bound"] | None = None,
    ) -> None:
        """It is training if there is a key. `frozen` are the other models that its task calls."""
        self.frozen_models = dict(frozen or {})
        self.module, self._runtime, self._key, self._calls = module, runtime, key, 0
        (nnx.Module.eval if key is None else nnx.Module.train)(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.method("__call__")(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._definition, name)
        return self.method(name) if inspect.ismethod(found) else found

    def method(self, name: str) -> Callable[..., Any]:
        plain = getattr(self._definition, name)
        signature = inspect.signature(plain)

        @functools.wraps(plain)
        def told(*args: Any, **kwargs: Any) -> Any:
            unset = signature.parameters.keys() - signature.bind_partial(*args, **kwargs).arguments
            kwargs |= {n: MODES[n] == (self._key is not None) for n in unset & MODES.keys()}
            key = self._next_key()
            if "rngs" in unset:
                kwargs["rngs"] = nnx.Rngs(0 if key is None else key)

            def run(module: Any, *args: Any, **kwargs: Any) -> Any:
                if isinstance(module, Linen):
                    return module.apply(name, key, args, kwargs)
                return getattr(module, name)(*args, **kwargs)

            if is_one_block(self.module):
                return rematerialized_call(self._runtime, run, self.module, args, kwargs)
            return run(self.module, *args, **kwargs)

        return told

    @property
    def _definition(self) -> Any:
        return self.module.definition() if isinstance(self.module, Linen) else self.module

    def _next_key(self) -> jax.Array | None:
        self._calls += 1
        return None if self._key is None else jax.random.fold_in(self._key, _CALLS + self._calls)


def call(method: Any, inputs: Arrays, **more: Any) -> Any:
    """Call a model, or a method of one, with what it asks for. `inputs` has the main one first."""
    method = method.method("__call__") if isinstance(method, Bound) else method
    asked = list(inspect.signature(method).parameters.values())
    is_positional = bool(asked) and asked[0].kind < inspect.Parameter.KEYWORD_ONLY
    offered, named = {"batch": inputs} | inputs | more, {}
    offered.pop(MASK, None)  # which is of rows, and not what a model means by that name
    for each in asked[is_positional:]:
        if each.name in (*MODES, "rngs") or each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            continue
        if each.name in offered:
            named[each.name] = offered[each.name]
        elif each.default is each.empty:
            raise InputError(
                f"model.name: {method.__qualname__} asks for `{each.name}`, and the task offers "
                f"{', '.join(offered):.500}. Rename it, or call the model in a task's `forward`."
            )
    return method(*list(inputs.values())[:is_positional], **named)

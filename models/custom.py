"""Lets a plain Flax module, NNX or Linen, stand where a built-in model does."""

import functools
import inspect
import math
import types
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx, traverse_util
from pydantic import ConfigDict, model_validator

from tpuflow.core import user_code
from tpuflow.core.errors import InputError, suggest
from tpuflow.core.manifests import fingerprint
from tpuflow.core.schema import CATEGORIES
from tpuflow.models.contracts import Arrays, ModelConfig, Signature
from tpuflow.models.layers.transformer import Dropout

KEY = "model.name"
# The parameters that tell a call whether it is training, with their value if it is.
MODES = {"train": True, "training": True, "is_training": True}
MODES |= {"deterministic": False, "use_running_average": False}
TRIAL_ROWS = 3
PROBE_ROWS, PROBE_OUTPUTS = 8, 32


class CustomConfig(ModelConfig):
    """Its further options go to the module's constructor."""

    model_config = ConfigDict(extra="allow")
    REFERENCE: ClassVar[str]

    # Fingerprints of the module's source and of its weights' shapes, when it was trained.
    tpuflow_code: str = ""
    tpuflow_shapes: str = ""

    @model_validator(mode="after")
    def _known_arguments(self) -> Self:
        kind = user_code.find(self.REFERENCE, KEY)
        names = _parameters(kind.__init__)
        for name in self.model_extra or {}:
            if name not in names and not _takes_any(kind.__init__):
                hint = suggest(
                    name, [n for n in names if n not in ("self", "rngs", "parent", "name")]
                )
                raise InputError(f"model.options.{name}: {self.REFERENCE} does not take it. {hint}")
        return self

    def fit(self, signature: Signature) -> Self:
        """Try the module on shapes alone, so that its mistakes show before a chip is asked for."""
        fresh = self.model_copy(update={"tpuflow_code": "", "tpuflow_shapes": ""})
        shapes = []

        def trial() -> None:
            with user_code.blamed(KEY, f"building {self.REFERENCE}"):
                model = adapted(self.REFERENCE)(
                    fresh, signature, dtype=jnp.float32, rngs=nnx.Rngs(0)
                )
            shapes.append(_shapes(model))
            rows = jnp.zeros((TRIAL_ROWS, *_input_shape(signature)))
            for switch in (model.train, model.eval):
                switch()
                with user_code.blamed(KEY, f"calling {self.REFERENCE} on an array {rows.shape}"):
                    _checked(model.apply(rows, "__call__"), signature.outputs, self.REFERENCE)

        jax.eval_shape(trial)
        code = user_code.fingerprint(self.REFERENCE, KEY)
        return self.model_copy(update={"tpuflow_code": code, "tpuflow_shapes": shapes[0]})

    def check_same_weights(self, stored: Self, owner: str) -> None:
        if stored.tpuflow_shapes != self.tpuflow_shapes:
            raise InputError(
                f"{KEY}: {self.REFERENCE} now has other weights than {owner} has stored. Restore "
                "its code, or use a new run id."
            )


class CustomModel(nnx.Module):
    SIZES: ClassVar[dict[str, dict[str, Any]]] = {}

    def __init__(
        self, config: CustomConfig, signature: Signature, *, dtype: Any, rngs: nnx.Rngs
    ) -> None:
        kind, shape = user_code.find(config.REFERENCE, KEY), _input_shape(signature)
        self.reference, self.outputs, self.categories = (
            config.REFERENCE,
            signature.outputs,
            signature.categories,
        )
        self.noise = Dropout(0.5, rngs=rngs)  # which knows the mode, and has a key in training
        offered = {"input_shape": shape, "dtype": dtype, "rngs": rngs}
        offered |= dict.fromkeys(("inputs", "in_features"), math.prod(shape))
        offered |= dict.fromkeys(("outputs", "num_classes"), signature.outputs)
        arguments = {n: offered[n] for n in _parameters(kind.__init__) if n in offered}
        arguments |= {n: _hashable(value) for n, value in (config.model_extra or {}).items()}
        self.is_image, self.input_shape = len(shape) > 1, shape
        self.build(kind, arguments, jnp.zeros((TRIAL_ROWS, *shape)), rngs)
        if config.tpuflow_shapes not in ("", _shapes(self)):
            raise InputError(
                f"{KEY}: {self.reference} now has other weights than the stored model. Restore its "
                "code, and give the changed class another name."
            )

    def build(self, kind: type, arguments: dict[str, Any], rows: jax.Array, rngs: nnx.Rngs) -> None:
        self.module = kind(**arguments)
        # Flax takes a bare array for a constant while it is being traced, and so would lose it.
        for _, part in list(nnx.iter_modules(self.module)):
            for name, value in list(vars(part).items()):
                if isinstance(value, jax.Array):
                    setattr(part, name, nnx.data(value))

    def apply(self, rows: jax.Array, method: str) -> Any:
        function = getattr(self.module, method)
        extra = _mode(function, not self.noise.deterministic)
        if "rngs" in _parameters(function):
            keys = self.noise.keys(1)
            extra["rngs"] = nnx.Rngs(0 if keys is None else keys[0])
        return function(rows, **extra)

    def __call__(self, inputs: Arrays) -> jax.Array:
        return _checked(self.apply(self.joined(inputs), "__call__"), self.outputs, self.reference)

    def probe(self) -> jax.Array:
        """Some outputs for fixed inputs. NumPy keeps this generator's numbers the same."""
        rows = np.random.RandomState(0).standard_normal((PROBE_ROWS, *self.input_shape))
        outputs = self.apply(jnp.asarray(rows, jnp.float32), "__call__")
        return outputs.reshape(PROBE_ROWS, -1)[:, :PROBE_OUTPUTS].ravel()

    def joined(self, inputs: Arrays) -> jax.Array:
        if self.is_image:
            return next(iter(inputs.values()))
        flat = [inputs[n].reshape(len(inputs[n]), -1) for n in sorted(inputs) if n != CATEGORIES]
        if CATEGORIES in inputs:
            flat.append(jax.nn.one_hot(inputs[CATEGORIES], self.categories).sum(1))
        return jnp.concatenate(flat, 1)


class CustomLinenModel(CustomModel):
    def build(self, kind: type, arguments: dict[str, Any], rows: jax.Array, rngs: nnx.Rngs) -> None:
        self.make = functools.partial(kind, **arguments)
        module = self.make()
        variables = module.init(rngs.params(), rows, **_mode(module.__call__, True))
        flat = traverse_util.flatten_dict(linen.meta.unbox(variables))
        self.paths = tuple(path for path in flat if path[0] not in ("intermediates", "losses"))
        kinds = {"params": nnx.Param}
        self.module = nnx.Dict(
            {".".join(p): kinds.get(p[0], nnx.Variable)(flat[p]) for p in self.paths}
        )

    def apply(self, rows: jax.Array, method: str) -> Any:
        module, keys = self.make(), self.noise.keys(1)
        flat = {path: self.module[".".join(path)][...] for path in self.paths}
        result, changed = module.apply(
            traverse_util.unflatten_dict(flat),
            rows,
            method=method,
            rngs=None if keys is None else keys[0],  # every stream falls back on this one
            mutable=sorted({path[0] for path in flat} - {"params"}),
            **_mode(getattr(module, method), keys is not None),
        )
        for path, value in traverse_util.flatten_dict(linen.meta.unbox(changed)).items():
            self.module[".".join(path)].set_value(value)
        return result


@functools.cache
def adapted(reference: str) -> Any:
    """Return the class that the engine builds. A stored model can name nothing but a module."""
    kind = user_code.find(reference, KEY)
    if not isinstance(kind, type) or not issubclass(kind, nnx.Module | linen.Module):
        raise InputError(
            f"{KEY}: {reference} is no Flax module. Name a subclass of flax.nnx.Module or of "
            "flax.linen.Module."
        )
    config = type("Config", (CustomConfig,), {"REFERENCE": reference, "__module__": __name__})
    members: dict[str, Any] = {"Config": config}
    if callable(getattr(kind, "embedding", None)):
        members["embedding"] = lambda self, inputs: self.apply(self.joined(inputs), "embedding")
    base = CustomLinenModel if issubclass(kind, linen.Module) else CustomModel
    return types.new_class(
        kind.__name__, (base,), exec_body=lambda namespace: namespace.update(members)
    )


def _checked(result: Any, outputs: int, reference: str) -> jax.Array:
    shape = getattr(result, "shape", None)
    if shape and (shape[1:] == (outputs,) or (len(shape), outputs) == (1, 1)):
        return result.reshape(-1, outputs)
    found = f"an array {shape}" if shape is not None else f"a {type(result).__name__}"
    raise InputError(
        f"{KEY}: {reference} returns {found} for {TRIAL_ROWS} rows, where the task needs "
        f"({TRIAL_ROWS}, {outputs}). Give its constructor a parameter `outputs`, and end with a "
        "layer of that size."
    )


def _input_shape(signature: Signature) -> tuple[int, ...]:
    first, *others = signature.inputs.values()
    if first.kind == "image" and not others:
        return first.shape
    return (signature.features + signature.categories,)


def _shapes(model: nnx.Module) -> str:
    flat = nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
    return fingerprint(
        [(path, [leaf.shape for leaf in jax.tree.leaves(found)]) for path, found in flat]
    )


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _takes_any(function: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


def _mode(function: Callable[..., Any], is_training: bool) -> dict[str, Any]:
    return {name: MODES[name] == is_training for name in _parameters(function) if name in MODES}


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value

"""Finds a user's model, and gives it a config that tells when its code has changed."""

import functools
import inspect
from typing import Any, ClassVar, Self

import jax
from flax import linen, nnx
from pydantic import ConfigDict, model_validator

from tpuflow.core import user_code
from tpuflow.core.errors import InputError, suggest
from tpuflow.core.manifests import fingerprint
from tpuflow.core.schema import TEXT
from tpuflow.models.building import parameters_of
from tpuflow.models.contracts import ModelConfig, Signature
from tpuflow.models.layers.transformer import vocabulary_for

KEY = "model.name"


class Fingerprinted(ModelConfig):
    """Those of the module's source and of its weights' shapes, when it was trained."""

    REFERENCE: ClassVar[str]

    tpuflow_code: str = ""
    tpuflow_shapes: str = ""

    def check_module(self, module: nnx.Module) -> None:
        if self.tpuflow_shapes not in ("", shapes_fingerprint(module)):
            raise InputError(
                f"{KEY}: {self.REFERENCE} now has other weights than the stored model. Restore its "
                "code, and give the changed class another name."
            )

    def check_same_weights(self, stored: Self, owner: str) -> None:
        if stored.tpuflow_shapes != self.tpuflow_shapes:
            raise InputError(
                f"{KEY}: {self.REFERENCE} now has other weights than {owner} has stored. Restore "
                "its code, or use a new run id."
            )


class Arguments(Fingerprinted):
    """For a class with no `Config`: its options go to its constructor."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _known_arguments(self) -> Self:
        for name in self.model_extra or {}:
            if name != "max_length":
                self._check_taken(name)
        return self

    def fit(self, signature: Signature) -> Self:
        """A model may have learnt its positions, so it is not led past the length of its rows."""
        given = (self.model_extra or {}).get("max_length")
        if not (TEXT in signature.inputs and signature.inputs[TEXT].tokenizer):
            if given is not None:
                self._check_taken("max_length")
            return self
        if given is not None and type(given) is not int:
            raise InputError("model.options.max_length: should be a number of tokens.")
        vocabulary_for(signature, None, given)
        return self.model_copy(update={"max_length": given or signature.length})

    def _check_taken(self, name: str) -> None:
        taken = parameters_of(module_class(self.REFERENCE))
        if name not in taken and all(p.kind is not p.VAR_KEYWORD for p in taken.values()):
            hint = suggest(name, [n for n in taken if n not in ("rngs", "parent", "name")])
            raise InputError(f"model.options.{name}: {self.REFERENCE} does not take it. {hint}")


def module_class(reference: str) -> Any:
    """A stored model can name nothing but a Flax module."""
    kind = user_code.find(reference, KEY)
    if not isinstance(kind, type) or not issubclass(kind, nnx.Module | linen.Module):
        raise InputError(
            f"{KEY}: {reference} is no Flax module. Name a subclass of flax.nnx.Module or of "
            "flax.linen.Module."
        )
    return kind


def config_class(reference: str) -> type[ModelConfig]:
    return _config_class(reference, module_class(reference))


def check_generates(reference: str) -> None:
    kind = module_class(reference)
    if hasattr(kind, "paged_step"):  # which a subclass of the decoder has in their place
        return
    if not all(hasattr(kind, name) for name in ("prefill", "decode_step")):
        raise InputError(
            f"predict.source: to generate, {reference} needs the methods `prefill` and "
            "`decode_step`. Add them, or set predict.output to score."
        )
    if not {"segments", "batch"} & inspect.signature(kind.prefill).parameters.keys():
        raise InputError(
            f"{KEY}: prompts are padded on the left, so `prefill` of {reference} must take "
            "`segments`, and pass over the places where that is 0."
        )


@functools.cache
def _config_class(reference: str, kind: type) -> type[ModelConfig]:
    given = getattr(kind, "Config", None)
    is_given = isinstance(given, type) and issubclass(given, ModelConfig)
    if is_given and "config" not in parameters_of(kind):
        raise InputError(f"{KEY}: {reference} has a Config, so its constructor must take `config`.")
    bases: Any = (Fingerprinted, given) if is_given else (Arguments,)
    return type("Config", bases, {"REFERENCE": reference, "__module__": __name__})


def shapes_fingerprint(module: nnx.Module) -> str:
    """Stored models hold this fingerprint, with the prefix that format 1 gave each weight."""
    flat = nnx.to_flat_state(nnx.state(module, nnx.Not(nnx.RngState)))
    return fingerprint(
        [(("module", *path), [a.shape for a in jax.tree.leaves(found)]) for path, found in flat]
    )

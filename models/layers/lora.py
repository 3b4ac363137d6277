"""LoRA (Hu et al., 2021): its options, and the names of its weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from tpuflow.config.lora import BaseType, Rank
from tpuflow.config.values import Positive, Share
from tpuflow.core.errors import InputError, suggest
from tpuflow.models.contracts import ModelConfig
from tpuflow.parallel import quantized_weights

# These follow the name of a projection's weight.
LORA_IN, LORA_OUT, SCALES = "_lora_a", "_lora_b", "_scales"
# Each projection, with the names that `transformers` has for it.
PROJECTIONS = {
    "query": ("q_proj", "q", "q_lin"),
    "key": ("k_proj", "k", "k_lin"),
    "value": ("v_proj", "v", "v_lin"),
    "out": ("o_proj", "o", "out_lin"),
    "gate": ("gate_proj", "wi_0"),
    "up": ("up_proj", "wi", "wi_1", "lin1", "fc1"),
    "down": ("down_proj", "wo", "lin2", "fc2"),
}


class Lora(NamedTuple):
    rank: int
    scale: float
    dropout: float
    targets: tuple[str, ...]  # none for all
    base: str

    @property
    def is_quantized(self) -> bool:
        return self.base in quantized_weights.KINDS

    def adapts(self, projection: str) -> bool:
        return not self.targets or projection.removeprefix("cross_") in self.targets


class LoraConfig(ModelConfig):
    """The options of a model whose layers can have adapters."""

    lora_rank: Rank = 0
    lora_alpha: Positive | None = None
    lora_dropout: Share = 0.0
    lora_targets: tuple[str, ...] = ()
    lora_base: BaseType = "float32"

    @property
    def lora(self) -> Lora | None:
        if not self.lora_rank:
            return None
        scale = (self.lora_alpha or 2 * self.lora_rank) / self.lora_rank
        return Lora(self.lora_rank, scale, self.lora_dropout, self.lora_targets, self.lora_base)


def lora_of(config: ModelConfig) -> Lora | None:
    return config.lora if isinstance(config, LoraConfig) else None


def targets_in(names: tuple[str, ...]) -> tuple[str, ...]:
    """Under tpuflow's names, and in its order."""
    known = {it: ours for ours, theirs in PROJECTIONS.items() for it in (ours, *theirs)}
    for name in set(names) - {*known, "all", "all-linear"}:
        hint = suggest(name, list(PROJECTIONS))
        raise InputError(f"model.lora.targets: there is no projection {name!r:.80}. {hint}")
    is_all = not set(names) <= known.keys()
    return () if is_all else tuple(it for it in PROJECTIONS if it in map(known.get, names))


def is_adapter(weight: str) -> bool:
    return weight.endswith((LORA_IN, LORA_OUT))


def parts_of(weight: str) -> tuple[str, ...]:
    """The names of all that `merged` may need."""
    return weight, weight + SCALES, weight + LORA_IN, weight + LORA_OUT


def merged(lora: Lora | None, name: str, weights: Mapping[str, Any]) -> Any:
    """Return a weight, or some layers of it, with what its adapter has learnt added in."""
    weight = weights[name]
    if name + SCALES in weights:
        weight = quantized_weights.dequantized(weight, weights[name + SCALES])
    if not lora or name + LORA_IN not in weights:
        return weight
    with jax.default_matmul_precision("highest"):
        learnt = (lora.scale * weights[name + LORA_OUT]) @ weights[name + LORA_IN]
    return weight.astype("float32") + learnt

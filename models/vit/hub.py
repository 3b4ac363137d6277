"""`vit` in Hugging Face's terms."""

from collections.abc import Mapping
from typing import Any

from tpuflow.models import hub_mapping
from tpuflow.models.vit.model import VitConfig

FAMILIES = ("vit",)
UNUSED = r"(classifier|pooler|decoder)\..*|embeddings\.mask_token"
COPIES: dict[str, str] = {}
_OPTIONS = {
    "width": ("hidden_size", 768),
    "depth": ("num_hidden_layers", 12),
    "heads": ("num_attention_heads", 12),
    "hidden": ("intermediate_size", 3072),
    "patch": ("patch_size", 16),
    "image_size": ("image_size", 224),
    "channels": ("num_channels", 3),
    "dropout": ("hidden_dropout_prob", 0),
    "norm_epsilon": ("layer_norm_eps", 1e-12),
}
_WHOLE = {"class_token": "embeddings.cls_token", "positions": "embeddings.position_embeddings"}
_ENDS = {
    "embed": "embeddings.patch_embeddings.projection",
    "norm": "layernorm",
    "head": "classifier",
}
_MODULES = {
    "attention_norm": "layernorm_before",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "out": "attention.output.dense",
    "mlp_norm": "layernorm_after",
    "up": "intermediate.dense",
    "down": "output.dense",
}


def options_of(config: Mapping[str, Any]) -> dict[str, Any]:
    hub_mapping.check_only("vit", config, {"hidden_act": ("gelu",), "qkv_bias": (True,)})
    options = hub_mapping.renamed(config, _OPTIONS) | hub_mapping.pixel_options(config, 0.5, 0.5)
    return hub_mapping.checked(VitConfig, options)


def bare_name(tensor: str) -> str:
    return tensor.removeprefix("vit.")


def tensor_names(config: VitConfig, weight: str) -> list[str] | str:
    if weight in _WHOLE:
        return _WHOLE[weight]
    module, _, leaf = weight.rpartition(".")
    if module in _ENDS:
        return f"{_ENDS[module]}.{hub_mapping.LEAVES[leaf]}"
    return hub_mapping.encoder_tensors(_MODULES, leaf, config.depth)


def tensor_shape(config: VitConfig, weight: str, shape: tuple[int, ...]) -> tuple[Any, ...]:
    if weight == "embed.kernel":
        return config.width, config.channels, config.patch, config.patch
    return (1, 1, *shape)[-3:] if weight in _WHOLE else hub_mapping.usual_shape(weight, shape)

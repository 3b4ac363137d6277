"""`vit` in Hugging Face's terms."""

from collections.abc import Mapping
from typing import Any

from tpuflow.core.schema import Schema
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
# In transformers 5 its modules, and so PEFT's tensors, have other names than its files' tensors.
_RENAMED_MODULES = {
    "vit.encoder.layer.": "vit.layers.",
    "attention.attention.query": "attention.q_proj",
    "attention.attention.key": "attention.k_proj",
    "attention.attention.value": "attention.v_proj",
    "attention.output.dense": "attention.o_proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}


def options_of(config: Mapping[str, Any]) -> dict[str, Any]:
    hub_mapping.check_only("vit", config, {"hidden_act": ("gelu",), "qkv_bias": (True,)})
    options = hub_mapping.renamed(config, _OPTIONS) | hub_mapping.pixel_options(config, 0.5, 0.5)
    return hub_mapping.checked(VitConfig, options)


def config_of(config: VitConfig, row: Schema, task: str) -> dict[str, Any]:
    height, width = _size(config, row)
    described: dict[str, Any] = {
        "model_type": "vit",
        "architectures": ["ViTForImageClassification"],
    }
    described |= hub_mapping.keyed(config, _OPTIONS)
    return described | {"image_size": height if height == width else [height, width]}


def exported(config: VitConfig, row: Schema, weight: str, values: Any) -> Any:
    grid = tuple(side // (config.patch or 1) for side in _size(config, row))
    return config.stretched(values, grid) if weight == "positions" else values


def _size(config: VitConfig, row: Schema) -> tuple[int, ...]:
    [column] = row.inputs.values()
    if any(side % (config.patch or 1) for side in column.shape[:2]):
        raise hub_mapping.no_form("patches that overhang the image", "change data.image_size")
    return column.shape[:2]


def bare_name(tensor: str) -> str:
    for older, newer in _RENAMED_MODULES.items():
        tensor = tensor.replace(newer, older)
    return tensor.removeprefix("vit.")


def full_name(config: VitConfig, tensor: str) -> str:
    return tensor if tensor.startswith("classifier.") else f"vit.{tensor}"


def module_name(module: str) -> str:
    for older, newer in _RENAMED_MODULES.items():
        module = module.replace(older, newer)
    return module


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
    return (
        (1, 1, *shape)[-3:] if weight in _WHOLE else hub_mapping.usual_shape(config, weight, shape)
    )

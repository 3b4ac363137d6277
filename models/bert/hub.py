"""`bert` in Hugging Face's terms."""

import re
from collections.abc import Mapping
from typing import Any

from tpuflow.models import hub_mapping
from tpuflow.models.bert.model import BertConfig

FAMILIES = ("bert",)
UNUSED = r"(classifier|pooler|cls|qa_outputs)\..*|embeddings\.(position|token_type)_ids"
COPIES: dict[str, str] = {}
_OPTIONS = {
    "width": ("hidden_size", 768),
    "depth": ("num_hidden_layers", 12),
    "heads": ("num_attention_heads", 12),
    "hidden": ("intermediate_size", 3072),
    "vocabulary": ("vocab_size", 30_522),
    "max_length": ("max_position_embeddings", 512),
    "text_kinds": ("type_vocab_size", 2),
    "activation": ("hidden_act", "gelu"),
    "dropout": ("hidden_dropout_prob", 0.1),
    "norm_epsilon": ("layer_norm_eps", 1e-12),
}
_ONLY = {
    "hidden_act": ("gelu", "gelu_new", "relu", "silu"),
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}
_WHOLE = {
    "embed": "embeddings.word_embeddings.weight",
    "kinds": "embeddings.token_type_embeddings.weight",
    "positions": "embeddings.position_embeddings.weight",
}
_ENDS = {
    "norm": "embeddings.LayerNorm",
    "pooler": "pooler.dense",
    "head": "classifier",
    "head.dense": "cls.predictions.transform.dense",
    "head.norm": "cls.predictions.transform.LayerNorm",
}
_MODULES = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}


def options_of(config: Mapping[str, Any]) -> dict[str, Any]:
    hub_mapping.check_only("bert", config, _ONLY)
    return hub_mapping.checked(
        BertConfig, hub_mapping.renamed(config, _OPTIONS) | {"layout": "original"}
    )


def bare_name(tensor: str) -> str:
    """The first published files have TensorFlow's names for a norm's weights."""
    return re.sub(r"gamma$", "weight", re.sub(r"beta$", "bias", tensor.removeprefix("bert.")))


def tensor_names(config: BertConfig, weight: str) -> list[str] | str:
    if weight in _WHOLE:
        return _WHOLE[weight]
    if weight == "head.token_bias":
        return "cls.predictions.bias"
    module, _, leaf = weight.rpartition(".")
    if module != "layers":
        return f"{_ENDS[module]}.{hub_mapping.LEAVES[leaf]}"
    return hub_mapping.encoder_tensors(_MODULES, leaf, config.depth)

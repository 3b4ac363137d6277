"""`bert` in Hugging Face's terms. It covers RoBERTa, XLM-R, DistilBERT and MPNet too."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tpuflow.core.schema import Schema
from tpuflow.models import hub_mapping
from tpuflow.models.bert.model import MPNET_BUCKETS, BertConfig


class Family(NamedTuple):
    name: str  # that its classes start with
    prefix: str  # of the encoder's tensors
    options: Mapping[str, tuple[str, Any]]
    modules: Mapping[str, str]  # of a layer
    ends: Mapping[str, str]  # the heads' modules
    token_bias: str
    stack: str = "encoder"
    counts_padding: bool = True  # so that positions start after the padding token's number


_OPTIONS = {
    "width": ("hidden_size", 768),
    "depth": ("num_hidden_layers", 12),
    "heads": ("num_attention_heads", 12),
    "hidden": ("intermediate_size", 3072),
    "vocabulary": ("vocab_size", 30_522),
    "max_length": ("max_position_embeddings", 512),
    "activation": ("hidden_act", "gelu"),
    "dropout": ("hidden_dropout_prob", 0.1),
    "norm_epsilon": ("layer_norm_eps", 1e-12),
}
_BERT = Family(
    "Bert",
    "bert",
    _OPTIONS | {"text_kinds": ("type_vocab_size", 2)},
    {
        "query": "attention.self.query",
        "key": "attention.self.key",
        "value": "attention.self.value",
        "out": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    },
    {
        "pooler": "pooler.dense",
        "head": "classifier",
        "head.dense": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
    },
    "cls.predictions.bias",
    counts_padding=False,
)
_ROBERTA = Family(
    "Roberta",
    "roberta",
    _BERT.options,
    _BERT.modules,
    {
        "pooler": "classifier.dense",
        "head": "classifier.out_proj",
        "head.dense": "lm_head.dense",
        "head.norm": "lm_head.layer_norm",
    },
    "lm_head.bias",
)
_ATTENTION = ("query", "key", "value", "out")
_MPNET = _ROBERTA._replace(
    name="MPNet",
    prefix="mpnet",
    options=_OPTIONS,
    modules={
        **_BERT.modules,
        **{name: f"attention.attn.{name[0]}" for name in _ATTENTION},
        "attention_norm": "attention.LayerNorm",
    },
)
_DISTILBERT = Family(
    "DistilBert",
    "distilbert",
    {
        "width": ("dim", 768),
        "depth": ("n_layers", 6),
        "heads": ("n_heads", 12),
        "hidden": ("hidden_dim", 3072),
        "vocabulary": _OPTIONS["vocabulary"],
        "max_length": _OPTIONS["max_length"],
        "activation": ("activation", "gelu"),
        "dropout": ("dropout", 0.1),
    },
    {
        **{name: f"attention.{name[0]}_lin" for name in _ATTENTION},
        "out": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "up": "ffn.lin1",
        "down": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    },
    {
        "pooler": "pre_classifier",
        "head": "classifier",
        "head.dense": "vocab_transform",
        "head.norm": "vocab_layer_norm",
    },
    "vocab_projector.bias",
    "transformer",
    counts_padding=False,
)
FAMILIES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA._replace(name="XLMRoberta"),
    "camembert": _ROBERTA._replace(name="Camembert"),
    "distilbert": _DISTILBERT,
    "mpnet": _MPNET,
}
_OF_HEADS = r"((pre_)?classifier|cls|lm_head|vocab_\w+|qa_outputs)\..*"
UNUSED = rf"{_OF_HEADS}|pooler\..*|embeddings\.(position|token_type)_ids"
COPIES: dict[str, str] = {}
_ONLY = {
    **dict.fromkeys(("hidden_act", "activation"), ("gelu", "gelu_new", "relu", "silu")),
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
    "relative_attention_num_buckets": (MPNET_BUCKETS,),
}
_WHOLE = {
    "embed": "embeddings.word_embeddings.weight",
    "kinds": "embeddings.token_type_embeddings.weight",
    "positions": "embeddings.position_embeddings.weight",
    "distances": "encoder.relative_attention_bias.weight",
}


def options_of(config: Mapping[str, Any]) -> dict[str, Any]:
    hub_mapping.check_only("bert", config, _ONLY)
    family = FAMILIES[config["model_type"]]
    options: dict[str, Any] = {"layout": "original", "family": config["model_type"]}
    options |= {"text_kinds": 0, "norm_epsilon": 1e-12} | hub_mapping.renamed(
        config, family.options
    )
    options = hub_mapping.checked(BertConfig, options)
    if not family.counts_padding:
        return options
    first = 1 + (1 if config.get("pad_token_id") is None else config["pad_token_id"])
    shifted = {"first_position": first, "max_length": options["max_length"] - first}
    return hub_mapping.checked(BertConfig, options | shifted)


def config_of(config: BertConfig, row: Schema, task: str) -> dict[str, Any]:
    if config.layout != "original" or task == "contacts":
        what = "the head for contacts" if task == "contacts" else "the layout rotary"
        raise hub_mapping.no_form(what, "train a classifier with the option layout: original")
    family = FAMILIES[config.family]
    head = "ForMaskedLM" if task == "masked" else "ForSequenceClassification"
    described = hub_mapping.keyed(config, family.options) | {
        "model_type": config.family,
        "architectures": [family.name + head],
        "max_position_embeddings": config.first_position + (config.max_length or 0),
    }
    return described | (
        {"pad_token_id": config.first_position - 1} if family.counts_padding else {}
    )


def bare_name(tensor: str) -> str:
    """The first published files have TensorFlow's names for a norm's weights."""
    tensor = re.sub(r"^(bert|roberta|distilbert|mpnet)\.", "", tensor)
    return re.sub(r"gamma$", "weight", re.sub(r"beta$", "bias", tensor))


def full_name(config: BertConfig, tensor: str) -> str:
    return (
        tensor if re.fullmatch(_OF_HEADS, tensor) else f"{FAMILIES[config.family].prefix}.{tensor}"
    )


def tensor_names(config: BertConfig, weight: str) -> list[str] | str:
    family = FAMILIES[config.family]
    if weight in _WHOLE:
        return _WHOLE[weight]
    if weight == "head.token_bias":
        return family.token_bias
    module, _, leaf = weight.rpartition(".")
    if module != "layers":
        ends = {"norm": "embeddings.LayerNorm", **family.ends}
        return f"{ends[module]}.{hub_mapping.LEAVES[leaf]}"
    return hub_mapping.encoder_tensors(family.modules, leaf, config.depth, family.stack)

"""`t5` in Hugging Face's terms. It covers version 1.1 and Flan-T5 too."""

from collections.abc import Mapping
from typing import Any

from tpuflow.core.schema import Schema
from tpuflow.models import hub_mapping
from tpuflow.models.t5.model import T5Config

FAMILIES = ("t5",)
UNUSED = r".*EncDecAttention\.relative_attention_bias\.weight"
_SHARED, STACK = "shared.weight", "encoder.layers"
COPIES = dict.fromkeys(
    ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"), _SHARED
)
STAND_INS = {"lm_head.weight": _SHARED}  # transformers 5 saves a head that equals it only once
_OPTIONS = {
    "width": ("d_model", 512),
    "depth": ("num_layers", 6),
    "decoder_depth": ("num_decoder_layers", None),
    "heads": ("num_heads", 8),
    "head_size": ("d_kv", 64),
    "hidden": ("d_ff", 2048),
    "vocabulary": ("vocab_size", 32_128),
    "buckets": ("relative_attention_num_buckets", 32),
    "max_distance": ("relative_attention_max_distance", 128),
    "norm_epsilon": ("layer_norm_epsilon", 1e-6),
    "dropout": ("dropout_rate", 0.1),
}
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gated-gelu": "gelu_new", "gated-silu": "silu"}
_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "out": "o"}


def options_of(config: Mapping[str, Any]) -> dict[str, Any]:
    only = {
        "feed_forward_proj": list(_ACTIVATIONS),
        "architectures": (["T5ForConditionalGeneration"],),
    }
    hub_mapping.check_only("t5", config, only)
    kind = config.get("feed_forward_proj") or "relu"
    options = hub_mapping.renamed(config, _OPTIONS) | {
        "activation": _ACTIVATIONS[kind],
        "gated": kind.startswith("gated"),
        "tied": config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True)),
        "start_token": config.get("decoder_start_token_id") or 0,
    }
    return hub_mapping.checked(T5Config, options)


def config_of(config: T5Config, row: Schema, task: str) -> dict[str, Any]:
    kinds = {(ours, kind.startswith("gated")): kind for kind, ours in _ACTIVATIONS.items()}
    if not (kind := kinds.get((config.activation, config.gated))):
        raise hub_mapping.no_form("this activation in T5", "train with another")
    return hub_mapping.keyed(config, _OPTIONS) | {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        "is_encoder_decoder": True,
        "feed_forward_proj": kind,
        "tie_word_embeddings": config.tied,
        "decoder_start_token_id": config.start_token,
    }


def full_name(config: T5Config, tensor: str) -> str:
    return tensor


def bare_name(tensor: str) -> str:
    return tensor


def tensor_names(config: T5Config, weight: str) -> list[str] | str:
    if weight in ("embed", "unembed"):
        return _SHARED if weight == "embed" else "lm_head.weight"
    stack, name = weight.split(".")[0], weight.split(".")[-1]
    if name == "norm":
        return f"{stack}.final_layer_norm.weight"
    if name == "distances":
        return f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    depth, mlp = (config.decoder_depth or 0, 2) if stack == "decoder" else (config.depth, 1)
    modules = {"attention_norm": "0.layer_norm", "cross_norm": "1.layer_norm"}
    modules |= {ours: f"0.SelfAttention.{theirs}" for ours, theirs in _PROJECTIONS.items()}
    modules |= {f"cross_{ours}": f"1.EncDecAttention.{t}" for ours, t in _PROJECTIONS.items()}
    dense = {"gate": "wi_0", "up": "wi_1" if config.gated else "wi", "down": "wo"}
    modules |= {ours: f"{mlp}.DenseReluDense.{theirs}" for ours, theirs in dense.items()}
    modules["mlp_norm"] = f"{mlp}.layer_norm"
    return [f"{stack}.block.{layer}.layer.{modules[name]}.weight" for layer in range(depth)]

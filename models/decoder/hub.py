"""`decoder` in Hugging Face's terms: its `config.json`, and the names of its tensors."""

from collections.abc import Mapping
from typing import Any

from tpuflow.core.errors import InputError
from tpuflow.core.schema import Schema
from tpuflow.models import hub_mapping
from tpuflow.models.decoder.config import DecoderConfig
from tpuflow.models.layers.rope import RopeScaling

# Each model type's class, and what `transformers` assumes where a config is silent.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("Llama", {"max_position_embeddings": 2048}),
    "mistral": (
        "Mistral",
        {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": ("Qwen2", {"num_key_value_heads": 32, "sliding_window": 4096}),
    "qwen3": ("Qwen3", {"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128}),
    "smollm3": (
        "SmolLM3",
        {"num_key_value_heads": 4, "tie_word_embeddings": True, "rope_theta": 2_000_000},
    ),
}
_USUAL = {
    "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
    "tie_word_embeddings": False,
}
_RENAMED = {
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_size",
    "intermediate_size": "hidden",
    "vocab_size": "vocabulary",
    "tie_word_embeddings": "tied",
    "rms_norm_eps": "norm_epsilon",
    "max_position_embeddings": "max_length",
}
_NEEDED = "hidden_size num_hidden_layers num_attention_heads intermediate_size vocab_size".split()  # noqa: SIM905
# Options that change the mathematics, and the only values that are implemented.
_ONLY: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "quantization_config": (),
    "per_layer_config": ({},),
}
_MODULES = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_ENDS = {
    "embed": "model.embed_tokens.weight",
    "norm": "model.norm.weight",
    "head": "lm_head.weight",
}
COPIES = {_ENDS["head"]: _ENDS["embed"]}  # some files of tied models hold both
UNUSED = r".*rotary_emb\.inv_freq"  # older files hold what follows from the config


def bare_name(tensor: str) -> str:
    return tensor


def full_name(config: DecoderConfig, tensor: str) -> str:
    return tensor


def tensor_names(config: DecoderConfig, weight: str) -> list[str] | str:
    """Return a weight's tensor, or for a stacked one the tensor of each layer."""
    if weight in _ENDS:
        return _ENDS[weight]
    name = weight.removeprefix("layers.")
    module, kind = _MODULES[name.removesuffix("_bias")], "bias" if "_bias" in name else "weight"
    return [f"model.layers.{layer}.{module}.{kind}" for layer in range(config.depth)]


def options_of(given: Mapping[str, Any]) -> dict[str, Any]:
    family = given["model_type"]
    name, assumed = FAMILIES[family]
    config: dict[str, Any] = _USUAL | assumed | dict(given)
    for key, values in _ONLY.items():
        if config.get(key) is not None and config[key] not in values:
            raise _unsupported(key, config[key])
    if (config.get("architectures") or [f"{name}ForCausalLM"]) != [f"{name}ForCausalLM"]:
        raise _unsupported("architectures", config["architectures"])
    if "AutoModelForCausalLM" in (config.get("auto_map") or {}):
        raise _unsupported("auto_map", config["auto_map"])
    if missing := [key for key in _NEEDED if not isinstance(config.get(key), int)]:
        raise InputError(f"model.init_from: its config.json has no {missing[0]}. Add it.")
    has_bias = family in ("llama", "qwen3", "smollm3") and bool(config.get("attention_bias"))
    options = {ours: config.get(theirs) for theirs, ours in _RENAMED.items()} | {
        **_rope(config),
        "window": _window(config),
        "no_rope_every": _no_rope_every(config) if family == "smollm3" else None,
        "qkv_bias": has_bias or family == "qwen2",
        "out_bias": has_bias,
        "mlp_bias": family in ("llama", "smollm3") and bool(config.get("mlp_bias")),
        "qk_norm": family == "qwen3",
        "family": family,
    }
    return hub_mapping.checked(DecoderConfig, options)


def config_of(config: DecoderConfig, row: Schema, task: str) -> dict[str, Any]:
    """Describe the model as the first family that means exactly the same by it."""
    options = config.model_dump(mode="json") | {"max_length": config.max_length or row.length}
    scaling = config.rope_scaling
    described = {theirs: options[ours] for theirs, ours in _RENAMED.items()} | {
        "hidden_act": "silu",
        "rope_theta": config.rope_theta,
        "rope_scaling": scaling and _scaling_entry(scaling),
        "sliding_window": config.window,
        "attention_bias": config.out_bias,
        "mlp_bias": config.mlp_bias,
    }
    if config.no_rope_every:
        described["no_rope_layer_interval"] = config.no_rope_every
    for family in sorted(FAMILIES, key=lambda name: name != config.family):
        entry = {"model_type": family, "architectures": [f"{FAMILIES[family][0]}ForCausalLM"]}
        if family.startswith("qwen") and config.window:
            entry |= {"use_sliding_window": True, "max_window_layers": 0}  # type: ignore[dict-item]
        again = options_of(entry | described)
        again["rope_scaling"] = options["rope_scaling"]  # with the keys that its type ignores
        if again == options | {"family": family}:
            return entry | described
    raise hub_mapping.no_form(
        "this mix of window, biases, qk_norm and no_rope_every", "train with other model.options"
    )


def _scaling_entry(scaling: RopeScaling) -> dict[str, Any]:
    extra = {
        "linear": (),
        "llama3": ("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
        "yarn": ("original_max_position_embeddings", "beta_fast", "beta_slow", "attention_factor"),
    }[scaling.rope_type]
    checked = RopeScaling.model_validate(scaling.model_dump())  # which makes defaults floats
    return checked.model_dump(include={"rope_type", "factor", *extra}, exclude_none=True)


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """`transformers` 4 writes `rope_theta` and `rope_scaling`, and 5 writes `rope_parameters`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise _unsupported("rope_scaling", given)
    scaling = {key: value for key, value in given.items() if value is not None}
    theta = scaling.pop("rope_theta", config["rope_theta"])
    kind = scaling.pop("rope_type", scaling.pop("type", "default"))
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise _unsupported("rope_type", kind)
    for key, value in list(scaling.items()):
        if (key, value) in (("partial_rotary_factor", 1), ("truncate", True)):
            del scaling[key]
        elif key not in RopeScaling.model_fields:
            raise _unsupported(f"rope_scaling.{key}", value)
    original = "original_max_position_embeddings"
    scaling[original] = (
        config.get(original) or scaling.get(original) or config["max_position_embeddings"]
    )
    scaled = None if kind == "default" else scaling | {"rope_type": kind}
    return {"rope_theta": theta, "rope_scaling": scaled}


def _window(config: Mapping[str, Any]) -> int | None:
    family, size = config["model_type"], config.get("sliding_window")
    kinds = set(config.get("layer_types") or ())
    if family == "mistral" and not kinds:
        return size
    if family == "mistral" or len(kinds) > 1:
        raise _unsupported("layer_types", sorted(kinds))
    if family == "llama" or not config.get("use_sliding_window") or not size:
        return None
    first = config.get("max_window_layers", 28)
    if kinds:
        return size if kinds == {"sliding_attention"} else None
    if family == "smollm3" or 0 < first < config["num_hidden_layers"]:
        raise _unsupported("use_sliding_window", "true for some layers only")
    return size if first == 0 else None


def _no_rope_every(config: Mapping[str, Any]) -> int | None:
    if not (rotates := config.get("no_rope_layers")):
        return config.get("no_rope_layer_interval", 4)
    every = rotates.index(0) + 1 if 0 in rotates else len(rotates) + 1
    if rotates != [int(layer % every != 0) for layer in range(1, len(rotates) + 1)]:
        raise _unsupported("no_rope_layers", rotates)
    return every


def _unsupported(key: str, value: Any) -> InputError:
    return hub_mapping.unsupported("decoder", key, value)

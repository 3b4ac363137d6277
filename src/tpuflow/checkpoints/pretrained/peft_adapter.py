"""Reads a LoRA adapter as PEFT saves it."""

import contextlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tpuflow.checkpoints import safetensors
from tpuflow.checkpoints.safetensors import Tensor
from tpuflow.config import hub, locations
from tpuflow.config.lora import LoraSettings
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.json_file import read_object
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import fingerprint
from tpuflow.core.validation import validate
from tpuflow.data.text.tokenizer_files import TOKENIZER_FILE
from tpuflow.models import catalogue, hub_mapping
from tpuflow.runs.artifacts import Adapter, Pretrained
from tpuflow.runs.published_files import weights_folder
from tpuflow.runs.reuse import Stamp

CONFIG_FILE, TENSORS_FILE = "adapter_config.json", "adapter_model.safetensors"
HEAD_FILE = "head_config.json"  # tpuflow's own, for PEFT keeps no names of classes
PREFIX = "base_model.model."
_OF_HEADS = r"((pre_)?classifier|pooler)\..*"
# These are honoured, or show in the tensors, or change nothing. Any other option must be off.
_KNOWN = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "base_model_name_or_path", "revision"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_pattern"),
    *("layers_to_transform", "task_type", "auto_mapping", "inference_mode", "peft_version"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying", "eva_config"),
}
# Other initialisations change the base model too.
_ONLY = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


def base_of(key: str, folder: str) -> str:
    """Return what an adapter was made for, as `model.init_from` would name it."""
    config = read_object(key, storage.join(folder, CONFIG_FILE))
    named, revision = str(config.get("base_model_name_or_path") or ""), config.get("revision")
    if named and storage.is_file(storage.join(named, "config.json")):
        return locations.absolute(named, Path.cwd())
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", named):
        return locations.HUB + named + (f"@{revision}" if revision else "")
    raise InputError(
        f"{key}: the adapter's base model, {named!r:.200}, is not here. Name that in "
        "model.init_from and the adapter in model.lora.adapter, or mend its adapter_config.json."
    )


def with_adapter(key: str, base: Pretrained, named: str, layout: Layout) -> Pretrained:
    from tpuflow.models.layers.lora import LORA_IN, PROJECTIONS, LoraConfig

    kind, terms = catalogue.config_class(base.model), catalogue.hub_terms(base.model)
    if base.format != "hf" or not issubclass(kind, LoraConfig):
        raise InputError(
            f"{key}: an adapter needs a transformer in Hugging Face's format as its base."
        )
    is_remote = named.startswith(locations.HUB)
    described, location = hub.describe(key, named) if is_remote else (named, named)
    given, folder = _config_in(key, described), weights_folder(layout, location)
    if is_remote and not storage.is_file(storage.join(folder, TENSORS_FILE)):
        hub.copy(key, location, TENSORS_FILE, storage.join(folder, TENSORS_FILE))
    tensors, config = tensors_in(folder, base.model), kind.model_validate(base.options)
    for name in tensors:
        if ".lora_" not in name and not re.fullmatch(_OF_HEADS, name):
            raise _unsupported(key, f"it holds all of {name:.100}")
    targets = []
    for target in PROJECTIONS:
        weight = f"{getattr(terms, 'STACK', 'layers')}.{target}{LORA_IN}"
        with contextlib.suppress(KeyError):  # the model has no gate
            targets += [target] * any(it in tensors for it in tensor_names(terms, config, weight))
    lora = validate(
        LoraSettings,
        {
            "rank": given.get("r", 8),
            "alpha": given.get("lora_alpha", 8),
            "dropout": given.get("lora_dropout"),
        },
        f"{key}: its {CONFIG_FILE} gives an impossible ",
    )
    assert lora.alpha
    options: dict[str, Any] = {
        "lora_rank": lora.rank,
        "lora_alpha": lora.alpha * (math.sqrt(lora.rank) if given.get("use_rslora") else 1),
        "lora_dropout": lora.dropout or 0,
        "lora_targets": targets,
    }
    adapter = Adapter(
        location=location,
        content=fingerprint(Stamp.of(storage.join(folder, TENSORS_FILE)).sha256, options),
        options=options,
        has_tokenizer=storage.is_file(storage.join(described, TOKENIZER_FILE)),
    )
    head = _head(key, base, described, tensors)
    return base.model_copy(update={"adapter": adapter, **head})


def lora_settings(lora: LoraSettings, adapter: Adapter) -> LoraSettings:
    """The adapter decides all but the dropout and the base's type."""
    from tpuflow.models.layers.lora import targets_in

    own = LoraSettings.model_validate(
        {k.removeprefix("lora_"): v for k, v in adapter.options.items()}
    )
    given = lora.model_copy(update={"targets": targets_in(lora.targets)})
    fixed = own.model_dump(include={"rank", "alpha", "targets"})
    for name, value in fixed.items():
        if getattr(given, name) and getattr(given, name) != value:
            raise InputError(f"model.lora.{name}: the adapter has {value}. Remove the setting.")
    return lora.model_copy(
        update=fixed | ({"dropout": own.dropout} if lora.dropout is None else {})
    )


def tensors_in(folder: str, model: str) -> dict[str, Tensor]:
    bare, found = (
        catalogue.hub_terms(model).bare_name,
        safetensors.list_tensors(folder, TENSORS_FILE),
    )
    return {bare(name.removeprefix(PREFIX)): tensor for name, tensor in found.items()}


def tensor_names(terms: Any, config: Any, weight: str) -> list[str]:
    """Those of each layer, for one of an adapter's two weights."""
    adapted, _, side = weight.rpartition("_lora_")
    names = terms.tensor_names(config, adapted)
    return [f"{name.removesuffix('.weight')}.lora_{side.upper()}.weight" for name in names]


def _config_in(key: str, folder: str) -> dict[str, Any]:
    if not (given := read_object(key, storage.join(folder, CONFIG_FILE))):
        raise InputError(
            f"{key}: {folder} has no {CONFIG_FILE}. Name a folder that PEFT has saved."
        )
    for name, value in given.items():
        if value not in _ONLY[name] if name in _ONLY else value and name not in _KNOWN:
            raise _unsupported(key, f"its {CONFIG_FILE} sets {name:.80} to {value!s:.100}")
    return given


def _head(key: str, base: Pretrained, folder: str, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    bias = tensors.get("classifier.out_proj.bias") or tensors.get("classifier.bias")
    if not bias:
        return {}
    names = base.classes if len(base.classes) == bias.shape[0] else range(bias.shape[0])
    config = {"id2label": {str(number): name for number, name in enumerate(names)}}
    config |= read_object(key, storage.join(folder, HEAD_FILE))
    config |= {"architectures": ["ForSequenceClassification"]}  # type: ignore[dict-item]
    task, classes = hub_mapping.head_of(config)
    unusable = "" if task else hub_mapping.head_name(config)
    return {"task": task, "classes": classes, "unusable_head": unusable}


def _unsupported(key: str, why: str) -> InputError:
    return InputError(
        f"{key}: {why}, which is not implemented. Merge the adapter with PEFT's merge_and_unload, "
        "and name the result."
    )

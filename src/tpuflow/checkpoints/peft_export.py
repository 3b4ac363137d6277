"""Writes what LoRA has trained as an adapter that PEFT loads."""

import numpy as np

from tpuflow.checkpoints import safetensors
from tpuflow.checkpoints.hub_files import write_companions, write_json
from tpuflow.checkpoints.pretrained import peft_adapter
from tpuflow.checkpoints.stored_weights import head_config, open_weights
from tpuflow.config import locations
from tpuflow.core import progress, storage
from tpuflow.core.errors import InputError
from tpuflow.engine.network import is_head, is_pooler
from tpuflow.models import catalogue
from tpuflow.models.catalogue import plain_task
from tpuflow.models.layers.lora import is_adapter, lora_of
from tpuflow.parallel import quantized_weights
from tpuflow.runs.model_card import copy_card
from tpuflow.runs.registry import Lineage, Model

_TASK_TYPES = {"decoder": "CAUSAL_LM", "t5": "SEQ_2_SEQ_LM", "bert": "SEQ_CLS"}


def write_adapter(model: Model, tokenizer: str, target: str, dtype: str, lineage: Lineage) -> None:
    """Its config comes last, so half an export does not load."""
    spec, config, terms = model.spec, model.spec.make_config(), catalogue.hub_terms(model.spec.name)
    if not (terms and (lora := lora_of(config))):
        raise InputError("--format: peft is for a model that was trained with model.lora. Use hf.")
    _check_base(model, lineage)
    terms.config_of(
        spec.without_lora().make_config(), spec.preprocessing.row, plain_task(spec.task)
    )
    head, rename = head_config(spec), getattr(terms, "module_name", str)
    with open_weights(model) as stored:
        tensors, saved = dict[str, np.ndarray](), set[str]()
        for weight in stored.shapes:
            if is_adapter(weight):
                names = peft_adapter.tensor_names(terms, config, weight)
                tensors |= dict(zip(names, stored.whole(weight), strict=True))
            elif head and (is_head(weight) or is_pooler(weight)):
                tensors[name := terms.tensor_names(config, weight)] = stored.tensor(weight)
                saved.add(name.partition(".")[0])
    tensors = {rename(terms.full_name(config, name)): it for name, it in tensors.items()}
    shapes = {peft_adapter.PREFIX + name: it.shape for name, it in tensors.items()}
    safetensors.write_tensors(
        target, shapes, dtype, iter(tensors.values()), peft_adapter.TENSORS_FILE
    )
    copy_card(model.uri, target)
    write_companions(spec, tokenizer, target)
    if head:
        write_json(target, peft_adapter.HEAD_FILE, head | {"ignore_mismatched_sizes": True})
    modules = sorted({name.partition(".lora_")[0] for name in tensors if ".lora_" in name})
    ends = sorted({module.rpartition(".")[2] for module in modules})
    name, _, revision = lineage.init_from.removeprefix(locations.HUB).rpartition("@")
    is_on_hub = lineage.init_from.startswith(locations.HUB)
    described = {
        "peft_type": "LORA",
        "task_type": None if plain_task(spec.task) == "masked" else _TASK_TYPES.get(spec.name),
        "base_model_name_or_path": name if is_on_hub else lineage.init_from,
        "revision": revision if is_on_hub else None,
        "r": lora.rank,
        "lora_alpha": config.lora_alpha or 2 * lora.rank,
        "lora_dropout": lora.dropout,
        "target_modules": modules if "dense" in ends else ends,  # which names several of BERT's
        "modules_to_save": sorted(saved) or None,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(target, peft_adapter.CONFIG_FILE, described)


def _check_base(model: Model, lineage: Lineage) -> None:
    """An adapter on another base than it was trained on would load, and be wrong."""
    origin, given = lineage.init_from, lineage.settings.get("model")
    changed = given.get("options") if isinstance(given, dict) else None
    if isinstance(changed, dict) and (keys := sorted(changed.keys() - {"dropout"})):
        progress.warn(f"The adapter's base must be given the same {', '.join(keys)} as in training")
    if not origin.startswith(locations.HUB) and not storage.is_file(
        storage.join(origin, "config.json")
    ):
        progress.warn(
            f"The adapter belongs to {origin}, where there is no model in Hugging Face's format. "
            "Load it on an export of exactly that model"
        )
    if (held := model.spec.options.get("lora_base")) in quantized_weights.KINDS:
        progress.warn(
            f"The adapter was trained and scored on a base in {held}, so on the published one it "
            "answers a little otherwise. The format hf has the weights as they were scored"
        )

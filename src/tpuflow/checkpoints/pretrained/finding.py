"""Finds out what `model.init_from` names, from its small files alone."""

from typing import Any

from tpuflow.checkpoints.pretrained import peft_adapter
from tpuflow.config import hub, locations
from tpuflow.config.settings import Settings
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.json_file import read_object
from tpuflow.core.layout import Layout
from tpuflow.models import catalogue, hub_mapping
from tpuflow.models.spec import without_lora
from tpuflow.runs import corrections, published_files
from tpuflow.runs.artifacts import Pretrained
from tpuflow.runs.listing import take_listing
from tpuflow.runs.registry import MODEL_FILE, ModelManifest, Registry, open_model

KEY = "model.init_from"
_ORBAX_FILE = "_METADATA"


def find_pretrained(settings: Settings, named: str, key: str = KEY) -> Pretrained:
    """For an adapter, this is its base model, with the adapter."""
    folder, location = _located(settings, named, key)
    adapter, adapter_key = settings.model.lora.adapter if key == KEY else "", "model.lora.adapter"
    usage = folder  # an adapter may say for itself how texts are cut and pooled
    if storage.is_file(storage.join(folder, peft_adapter.CONFIG_FILE)):
        if adapter not in ("", location):
            raise InputError(f"{adapter_key}: {key} is an adapter too. Name the base model there.")
        adapter, adapter_key = location, key
        if not storage.is_file(storage.join(folder, "config.json")):
            named = peft_adapter.base_of(key, folder)
            folder, location = _located(settings, named, key)
    usage = usage if storage.is_file(storage.join(usage, "modules.json")) else folder
    found = _described(settings, named, key, folder, location, usage)
    if not adapter:
        return found
    return peft_adapter.with_adapter(adapter_key, found, adapter, Layout(settings.storage))


def _located(settings: Settings, named: str, key: str) -> tuple[str, str]:
    """Return the folder with its small files, and its lasting name."""
    if named.startswith(locations.HUB):
        return hub.describe(key, named)
    folder = Registry.of(settings).locate(named, key)
    return folder, folder


def _described(
    settings: Settings, named: str, key: str, folder: str, location: str, usage: str
) -> Pretrained:
    if storage.is_file(storage.join(folder, MODEL_FILE)):
        spec, content = (stored := open_model(folder)).spec, stored.identity
        # Its adapters are merged into its weights as it is loaded.
        options = without_lora(spec.options)
        return Pretrained(
            format="tpuflow",
            location=location,
            model=spec.name,
            options=options,
            content=content,
            generation=spec.preprocessing.generation,
            dtype=published_dtype(folder, ModelManifest.of(folder)),
        )
    config = read_object(key, storage.join(folder, "config.json"))
    if key == KEY and "model_type" not in config and (tree := _orbax_tree(folder)):
        if not settings.model.name:
            raise InputError(f"model.name: {named} holds only weights. Name their model.")
        content = take_listing(tree, Layout(settings.storage), bool)[0]
        return Pretrained(
            format="orbax", location=tree, model=settings.model.name, options={}, content=content
        )
    if not config:
        raise InputError(
            f"{key}: {named} has neither a config.json nor a {MODEL_FILE}. Name a model's folder, "
            "hf:OWNER/NAME, champion or a version."
        )
    config[hub_mapping.PREPROCESSOR] = read_object(
        key, storage.join(folder, hub_mapping.PREPROCESSOR)
    )
    (model, options), (task, classes) = _translate(config), hub_mapping.head_of(config)
    pooling = published_files.pooling_of(key, usage)
    can_pool = "pooling" in catalogue.model_class(model).Config.model_fields
    options |= pooling if can_pool else {}
    if pooling and task == "masked":  # sentence-transformers keeps that name, and drops the head
        task, config["architectures"] = "", []
    framing, generates = (
        None,
        any(catalogue.TASKS[t].generates for t in catalogue.MODELS[model].tasks),
    )
    if side := options.get("image_size"):
        framing = published_files.framing_of(key, config[hub_mapping.PREPROCESSOR], int(str(side)))
    content = location
    if not location.startswith(locations.HUB):
        content = take_listing(
            folder, Layout(settings.storage), lambda p: p.endswith(".safetensors")
        )[0]
    return Pretrained(
        format="hf",
        location=location,
        model=model,
        options=options,
        content=content,
        task=task,
        classes=classes,
        unusable_head="" if task else hub_mapping.head_name(config),
        length=published_files.length_of(key, usage),
        has_prompt=published_files.has_prompt(key, usage),
        unpooled=bool(pooling) and not can_pool,
        generation=published_files.generation_of(key, folder, config) if generates else {},
        framing=framing,
        dtype=published_files.dtype_of(config),
    )


def _orbax_tree(folder: str) -> str:
    """The folder of one saved tree. A CheckpointManager has one for each item of each step."""
    if storage.is_file(storage.join(folder, _ORBAX_FILE)):
        return folder
    inner = [name for name in storage.children(folder) if not storage.is_file(f"{folder}/{name}")]
    trees = [name for name in inner if storage.is_file(storage.join(folder, name, _ORBAX_FILE))]
    steps = sorted(filter(str.isdecimal, inner), key=int)
    if steps or len(trees) > 1:
        raise InputError(
            f"{KEY}: {folder} holds several checkpoints or items. Add one of "
            f"{', '.join(steps[-10:] or trees[:10])} to the path."
        )
    return storage.join(folder, trees[0]) if trees else ""


def published_dtype(uri: str, manifest: ModelManifest) -> str:
    """That of the published model which a stored one descends from, if any."""
    lineage = manifest.lineage
    if lineage.dtype or manifest.seen or not lineage.init_from:
        return lineage.dtype
    return published_files.dtype_of(corrections.source_config(uri, lineage.init_from))


def _translate(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    family, known = str(config.get("model_type")), list[str]()
    for model in catalogue.MODELS:
        if terms := catalogue.hub_terms(model):
            if family in terms.FAMILIES:
                return model, terms.options_of(config)
            known += terms.FAMILIES
    raise InputError(
        f"{KEY}: the architecture {family!r:.80} is not supported. Choose a model whose "
        f"model_type is one of: {', '.join(known)}."
    )

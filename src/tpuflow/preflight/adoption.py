"""Lets a Hugging Face model predict as it is, by giving it a manifest that points at its files."""

from tpuflow.checkpoints.pretrained import staging
from tpuflow.checkpoints.pretrained.finding import find_pretrained
from tpuflow.config.settings import ModelSettings, Settings
from tpuflow.config.settings_file import settings_from
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import fingerprint
from tpuflow.core.schema import TEXT, Column, Preprocessing, Schema
from tpuflow.data.formats.contract import plain_name
from tpuflow.data.processors import processor_for
from tpuflow.data.sources.contract import Request
from tpuflow.data.text.tokenizer_files import store_tokenizer
from tpuflow.models import catalogue
from tpuflow.models.spec import ModelSpec, specify
from tpuflow.runs.artifacts import Pretrained
from tpuflow.runs.registry import MODEL_FILE, TOKENIZER_FOLDER, ModelManifest


def adopt(settings: Settings, named: str, key: str) -> str:
    """Return the URI of a model that `open_model` opens."""
    try:
        return _staged(Layout(settings.storage), *described(settings, named, key))
    except InputError as error:
        message = (
            str(error).replace("model.init_from:", f"{key}:").replace("data.tokenizer:", f"{key}:")
        )
        raise InputError(message) from None


def described(settings: Settings, named: str, key: str) -> tuple[Pretrained, ModelSpec]:
    """This fetches no weights."""
    pretrained = find_pretrained(settings, named, key)
    task, adapter = pretrained.task, pretrained.adapter
    options = pretrained.options | (adapter.options if adapter else {})
    if pretrained.unusable_head and settings.predict.output != "embedding":
        raise InputError(
            f"{key}: the head of {named}, {pretrained.unusable_head}, is not implemented. Train "
            "another with model.init_from, or set predict.output to embedding."
        )
    if pretrained.unpooled and settings.predict.output == "embedding":
        raise InputError(
            f"{key}: the pooling in the modules.json of {named} is implemented only for bert. "
            "Choose such a model."
        )
    if pretrained.has_prompt and task in ("classify", "regress"):
        raise InputError(
            f"{key}: the default prompt in the config_sentence_transformers.json of {named} is not "
            "implemented. Remove it there, and put it before each text."
        )
    if not task and "headless" in options:
        task, options = "masked", options | {"headless": True}
    if task not in catalogue.model_entry(pretrained.model).tasks:
        raise InputError(
            f"{key}: {named} has no head that tpuflow can use. Train one, with model.init_from."
        )
    model = ModelSettings(name=pretrained.model)
    alone = settings.model_copy(update={"task": task, "model": model})
    row = _row(alone, pretrained)
    preprocessing = Preprocessing(
        row=row,
        classes=pretrained.classes,
        target=staging.UNSCALED if task == "regress" else None,
        generation=pretrained.generation,
        is_published=True,
    )
    return pretrained, specify(alone, preprocessing, options)


def _staged(layout: Layout, pretrained: Pretrained, spec: ModelSpec) -> str:
    name, row = fingerprint(pretrained, spec), spec.preprocessing.row
    uri = layout.imported(name)
    if not storage.is_file(storage.join(uri, MODEL_FILE)):
        staging.stage(layout, pretrained, spec)
        if row.tokenizer:
            storage.copy_folder(
                layout.tokenizer(row.tokenizer), storage.join(uri, TOKENIZER_FOLDER)
            )
        folder, adapted = (  # so that the storage may move
            it.removeprefix(layout.imported(""))
            for it in staging.weights_folders(layout, pretrained)
        )
        checksums = {"files": int(name[:13], 16)}
        manifest = ModelManifest(
            spec=spec, checksums=checksums, run_id="", step=0, safetensors=folder, adapter=adapted
        )
        manifest.write(storage.join(uri, MODEL_FILE))
    return uri


def _row(settings: Settings, pretrained: Pretrained) -> Schema:
    processor, data = processor_for(settings.model.name, settings.task), settings.data
    if not processor.tokenizer:
        side = data.image_size or pretrained.options["image_size"]
        shape = side, side, pretrained.options["channels"]
        image = Column(kind="image", shape=shape, framing=pretrained.framing)  # type: ignore[arg-type]
        return Schema(inputs={"image": image})
    tokenizer = store_tokenizer(pretrained.tokenizer, Layout(settings.storage))
    # So that no text is cut that its own libraries would read whole.
    usual = processor.longest if processor.is_tabular else processor.length
    usual = min(usual, pretrained.length or usual) if processor.is_tabular else usual
    length = data.length or min(usual, int(str(pretrained.options.get("max_length") or usual)))
    settings = settings_from(settings.model_dump(), [("data.length", length)])
    row = processor.row(Request.to_train(settings, tokenizer))
    names = (
        tuple(map(plain_name, data.input or (data.text or TEXT,))) if processor.is_tabular else ()
    )
    return Schema(inputs=row.inputs | {TEXT: row.inputs[TEXT].model_copy(update={"names": names})})

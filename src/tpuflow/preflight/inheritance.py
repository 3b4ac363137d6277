"""Fills in what the settings leave to a stored model: the model's name, the task, the tokenizer."""

from typing import NamedTuple

from tpuflow.checkpoints.pretrained.finding import find_pretrained
from tpuflow.checkpoints.pretrained.peft_adapter import lora_settings
from tpuflow.config import hub, locations, sources
from tpuflow.config.settings import FINE_TUNING_RATE, MAX_LENGTH, NEW_MODEL_RATE, Settings
from tpuflow.config.settings_file import settings_from
from tpuflow.core import progress, storage, user_code
from tpuflow.core.errors import InputError
from tpuflow.core.layout import Layout
from tpuflow.data import formats
from tpuflow.data.processors import processor_for
from tpuflow.data.text import tokenizer_files
from tpuflow.models import catalogue
from tpuflow.models.spec import model_config
from tpuflow.models.tasks.options import check_options
from tpuflow.runs.artifacts import Pretrained, Run
from tpuflow.runs.registry import TOKENIZER_FOLDER, open_model

PROCESSOR_KEYS: tuple[str, ...] = ("text", "tokenizer", "length", "target_length", "user", "item")
PROCESSOR_KEYS += ("chat_template", "chat_template_kwargs", "turns")
HARSH_RATE = 1e-3


class Inheritance(NamedTuple):
    settings: Settings
    pretrained: Pretrained | None = None
    tokenizer: str = ""
    longest: int = 0  # that rows may grow to


def for_training(settings: Settings, begun: Run | None) -> Inheritance:
    """A run that has `begun` keeps what it found then, though the Hub or the champion moves on."""
    model, data, pretrained, rate = (
        settings.model,
        settings.data,
        None,
        _usual_rate(settings, begun),
    )
    then = begun and begun.settings.model
    if then and (then.init_from, then.lora.adapter) != (model.init_from, model.lora.adapter):
        begun = None
    if model.init_from:
        pretrained = begun.pretrained if begun else find_pretrained(settings, model.init_from)
    if pretrained and pretrained.adapter:
        model = model.model_copy(update={"lora": lora_settings(model.lora, pretrained.adapter)})
    settings = settings.model_copy(update={"model": model}).with_derived_defaults(rate)
    idle = [] if model.lora.rank or begun else sorted(model.lora.model_dump(exclude_defaults=True))
    if idle and "model.lora.rank" not in settings.sweep.space:
        raise InputError(f"model.lora.{idle[0]}: needs model.lora.rank. Set that, such as to 16.")
    if pretrained and model.name not in ("", pretrained.model):
        raise InputError(f"model.name: model.init_from is a {pretrained.model}. Remove the name.")
    if pretrained and not model.lora.rank and settings.train.peak_rate >= HARSH_RATE:
        progress.warn(
            f"train.learning_rate {settings.train.peak_rate:g} may wipe out what "
            f"model.init_from knows. {FINE_TUNING_RATE:g} is usual."
        )
    name = pretrained.model if pretrained else model.name
    task = catalogue.task_for(name, settings.task)
    settings = settings_from(settings.model_dump(), [("model.name", name), ("task", task)])
    check_options(settings)
    settings = _in_one_pass(settings)
    processor, config = processor_for(name, task), None
    if unused := [
        key
        for key in PROCESSOR_KEYS
        if key in data.model_dump(exclude_defaults=True) and key not in processor.settings
    ]:
        raise InputError(
            f"data.{unused[0]}: {name} has no use for it in the task {task}. Remove it, or use one "
            f"of: {', '.join(_readers_of(unused[0]))}."
        )
    if settings.evaluate.by and not processor.is_tabular:
        raise InputError(f"evaluate.by: the task {task} has no columns to name. Remove it.")
    is_own = user_code.is_reference(name)
    if (
        processor.tokenizer
        or pretrained
        or is_own
        or model.size
        or model.options
        or model.lora.rank
    ):
        config = model_config(
            settings.model, pretrained.options if pretrained else None
        )  # it imports JAX
    if pretrained and pretrained.format == "hf" and not data.image_size:
        side = pretrained.options.get("image_size")
        settings = settings_from(settings.model_dump(), [("data.image_size", side)])
    if not processor.tokenizer:
        return Inheritance(settings, pretrained)
    reading = {"tokenizer", "chat_template", "chat_template_kwargs"}
    read = begun and begun.settings.data.model_dump(include=reading)
    if begun and begun.tokenizer and read == data.model_dump(include=reading):
        tokenizer = begun.tokenizer
    else:
        tokenizer = _tokenizer(settings, pretrained, processor.tokenizer)
    longest = min(
        processor.longest or processor.length, getattr(config, "max_length", 0) or MAX_LENGTH
    )
    length = data.length or min(processor.length, longest)
    settings = settings_from(settings.model_dump(), [("data.length", length)])
    return Inheritance(settings, pretrained, tokenizer, 0 if data.length else longest)


def _usual_rate(settings: Settings, begun: Run | None) -> float:
    if begun:
        return begun.settings.train.peak_rate
    entry = catalogue.MODELS.get(settings.model.name)
    is_small = settings.model.size in ("", "small")
    return entry.learning_rate if entry and is_small else NEW_MODEL_RATE


def _in_one_pass(settings: Settings) -> Settings:
    if not catalogue.task_entry(settings.task).couples_rows:
        return settings
    if (settings.train.accumulation or 1) > 1:
        raise InputError(
            f"train.accumulation: the loss of {settings.task} couples the rows of a batch, so "
            "microbatches would change it. Remove the setting."
        )
    return settings_from(settings.model_dump(), [("train.accumulation", 1)])


def for_predicting(settings: Settings, model_uri: str) -> Inheritance:
    spec, tokenizer = open_model(model_uri).spec, adopt_tokenizer(settings, model_uri)
    changes = {"task": spec.task, "model": settings.model.model_copy(update={"name": spec.name})}
    return Inheritance(settings.model_copy(update=changes), None, tokenizer)


def adopt_tokenizer(settings: Settings, model_uri: str) -> str:
    """Make a stored model's tokenizer, if it has one, known to this storage."""
    if name := open_model(model_uri).spec.preprocessing.row.tokenizer:
        folder = storage.join(model_uri, TOKENIZER_FOLDER)
        tokenizer_files.adopt_tokenizer(folder, name, Layout(settings.storage))
    return name


def _readers_of(key: str) -> list[str]:
    return [
        name
        for name, entry in catalogue.MODELS.items()
        if any(key in processor_for(name, task).settings for task in entry.tasks)
    ]


def _tokenizer(settings: Settings, pretrained: Pretrained | None, default: str) -> str:
    data, named = settings.data, settings.data.tokenizer
    is_stored = bool(pretrained and pretrained.format == "tpuflow")
    if pretrained and is_stored and not (named or data.chat_template or data.chat_template_kwargs):
        return adopt_tokenizer(settings, pretrained.location)
    is_protein = formats.format_name(sources.entries(data.all_sources)[0]) == formats.FASTA
    usual = locations.PROTEIN if is_protein else default
    pretrained = None if pretrained and pretrained.format == "orbax" else pretrained  # has none
    location = named or (pretrained.tokenizer if pretrained else usual)
    name = tokenizer_files.store_tokenizer(
        location, Layout(settings.storage), data.chat_template, data.chat_template_kwargs
    )
    if pretrained and named:
        _check_same_tokens(settings, pretrained, name)
    return name


def _check_same_tokens(settings: Settings, pretrained: Pretrained, name: str) -> None:
    """Another tokenizer may bring a template or further tokens, but no other numbering."""
    folder = pretrained.tokenizer
    if folder.startswith(locations.HUB):
        folder = hub.describe("model.init_from", folder)[0]
    given = tokenizer_files.vocabulary_in(Layout(settings.storage).tokenizer(name))
    if vocabulary := tokenizer_files.vocabulary_in(folder):
        # Chat models give names to the tokens that their base only reserves.
        fits = sum(given.get(token) == number for token, number in vocabulary.items()) > 0.99 * len(
            vocabulary
        )
    else:
        fits = 4 * len(given) > int(str(pretrained.options.get("vocabulary") or 0))
    if not fits:
        raise InputError(
            "data.tokenizer: the weights of model.init_from belong to another tokenizer, so every "
            "token would mean something else to them. Remove it, or name the model's own."
        )

"""The tables of models and tasks. Reading them imports no JAX, unless the user's code does."""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tpuflow.config.locations import BYTES, PROTEIN
from tpuflow.core import user_code
from tpuflow.core.errors import InputError, suggest


@dataclass(frozen=True)
class Form:
    """The way in which a source becomes rows."""

    name: str
    keys: tuple[str, ...] = ()  # the settings under `data` that it has beside the common ones
    tokenizer: str = ""  # the default, where it has one
    length: int = 0  # the default
    is_table: bool = True  # whose rows have labels. Else the data is its own label
    packs: bool = False  # several documents into a row
    asks: str = ""  # the kind of input that `predict.source` becomes, where training has another
    longest: int = 0  # that the default length grows to, if the data needs it


_TEXT = ("text", "tokenizer", "length")
TABLE = Form("table")
SENTENCES = Form("sentences", _TEXT, BYTES, 128, longest=2048)
MOLECULES = Form("molecules", ("text", "length"), length=64)
INTERACTIONS = Form("interactions", ("user", "item"), asks="ids")
DOCUMENTS = Form("documents", _TEXT, BYTES, 1024, False, packs=True, asks="prompt", longest=8192)
PASSAGES = Form("passages", _TEXT, BYTES, 512, False, packs=True, asks="passage")
PAIRS = Form(
    "pairs", (*_TEXT, "target_length"), BYTES, 512, False, packs=True, asks="passage", longest=2048
)
STRUCTURES = Form("structures", ("tokenizer", "length"), PROTEIN, 256, False)


@dataclass(frozen=True)
class ModelEntry:
    location: str
    tasks: tuple[str, ...] = ("classify", "regress")  # the first is the default
    hub: str = ""  # the module that speaks of it in Hugging Face's terms
    form: Form = TABLE  # for a task that leaves it to the model
    quantizes: bool = False


MODELS = {
    "mlp": ModelEntry("tpuflow.models.mlp:Mlp"),
    "cnn": ModelEntry("tpuflow.models.cnn:Cnn"),
    "resnet": ModelEntry("tpuflow.models.resnet.model:Resnet", hub="tpuflow.models.resnet.hub"),
    "vit": ModelEntry("tpuflow.models.vit.model:Vit", hub="tpuflow.models.vit.hub"),
    "decoder": ModelEntry(
        "tpuflow.models.decoder.model:Decoder",
        ("language",),
        "tpuflow.models.decoder.hub",
        quantizes=True,
    ),
    "bert": ModelEntry(
        "tpuflow.models.bert.model:Bert",
        ("classify", "regress", "masked", "contacts"),
        "tpuflow.models.bert.hub",
        SENTENCES,
        quantizes=True,
    ),
    "t5": ModelEntry(
        "tpuflow.models.t5.model:T5", ("seq2seq",), "tpuflow.models.t5.hub", quantizes=True
    ),
    "dlrm": ModelEntry("tpuflow.models.dlrm:Dlrm", ("recommend",)),
    "gnn": ModelEntry("tpuflow.models.gnn:Gnn", form=MOLECULES),
}


@dataclass(frozen=True)
class Metric:
    higher_is_better: bool
    is_share: bool = False


@dataclass(frozen=True)
class TaskEntry:
    location: str
    metrics: Mapping[str, Metric]  # the first is the one that models are judged by, unless set
    form: Form | None = None
    learns_numbers: bool = False
    generates: bool = False
    has_guess: bool = False  # a plain one as its baseline. Else that is the untrained model
    adam_beta2: float = 0.999
    extends: str = ""  # the task that one of the user's own builds on


_SHARE, _ERROR = Metric(higher_is_better=True, is_share=True), Metric(higher_is_better=False)
_OF_TOKENS = {"loss": _ERROR, "perplexity": _ERROR, "accuracy": _SHARE}
_SHORT_MEMORY = 0.95  # a longer one lets the loss of large models spike
TASKS = {
    "classify": TaskEntry(
        "tpuflow.models.tasks.classify:Classify",
        {"accuracy": _SHARE, "macro_f1": _SHARE, "loss": _ERROR},
        has_guess=True,
    ),
    "regress": TaskEntry(
        "tpuflow.models.tasks.regress:Regress",
        {"r2": _SHARE, "rmse": _ERROR, "mae": _ERROR},
        has_guess=True,
        learns_numbers=True,
    ),
    "language": TaskEntry(
        "tpuflow.models.tasks.language:Language",
        _OF_TOKENS,
        DOCUMENTS,
        generates=True,
        adam_beta2=_SHORT_MEMORY,
    ),
    "masked": TaskEntry(
        "tpuflow.models.tasks.masked:Masked", _OF_TOKENS, PASSAGES, adam_beta2=_SHORT_MEMORY
    ),
    "seq2seq": TaskEntry(
        "tpuflow.models.tasks.seq2seq:Seq2Seq",
        _OF_TOKENS,
        PAIRS,
        generates=True,
        adam_beta2=_SHORT_MEMORY,
    ),
    "recommend": TaskEntry(
        "tpuflow.models.tasks.recommend:Recommend",
        {"hit_rate": _SHARE, "ndcg": _SHARE, "rmse": _ERROR},
        INTERACTIONS,
        has_guess=True,
        learns_numbers=True,
    ),
    "contacts": TaskEntry(
        "tpuflow.models.tasks.contacts:Contacts", {"precision": _SHARE, "loss": _ERROR}, STRUCTURES
    ),
}


def model_entry(name: str) -> ModelEntry:
    if user_code.is_reference(name):
        return ModelEntry(name)
    if name not in MODELS:
        hint = suggest(name, [*MODELS, "package.module:Class"])
        hint = "Name trained weights in model.init_from." if name.startswith("hf:") else hint
        raise InputError(f"model.name: unknown model {name!r:.80}. {hint}")
    return MODELS[name]


def model_class(name: str) -> Any:
    if user_code.is_reference(name):
        return importlib.import_module("tpuflow.models.custom").adapted(name)
    return pkgutil.resolve_name(model_entry(name).location)


def hub_terms(name: str) -> Any:
    module = model_entry(name).hub
    return importlib.import_module(module) if module else None


def task_entry(name: str) -> TaskEntry:
    """For a task of the user's own, this imports it."""
    if user_code.is_reference(name):
        return importlib.import_module("tpuflow.models.tasks.custom").entry_of(name)
    if name not in TASKS:
        raise InputError(f"task: unknown task {name!r:.80}. {suggest(name, list(TASKS))}")
    return TASKS[name]


def task_for(model: str, task: str) -> str:
    """Return the task that the settings name, or else the model's own."""
    plain = task and (task_entry(task).extends or task)
    tasks = model_entry(model).tasks
    if plain and plain not in tasks:
        able = " or ".join(name for name, entry in MODELS.items() if plain in entry.tasks)
        raise InputError(f"task: {model} cannot do {plain}. Use the task {tasks[0]}, or {able}.")
    return task or tasks[0]


def form_of(model: str, task: str) -> Form:
    return task_entry(task_for(model, task)).form or model_entry(model).form


def judged_metric(task: str, name: str) -> tuple[str, Metric]:
    """Return the metric that `promote.metric` names, or the task's main one."""
    metrics = task_entry(task).metrics
    name = name or next(iter(metrics))
    if name not in metrics:
        raise InputError(
            f"promote.metric: {task} has no metric {name!r:.80}. {suggest(name, list(metrics))}"
        )
    return name, metrics[name]

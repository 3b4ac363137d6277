"""The tables of models and tasks. Reading them imports no JAX, unless the user's code does."""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tpuflow.config.settings import NEW_MODEL_RATE, Settings
from tpuflow.core import user_code
from tpuflow.core.errors import InputError, suggest
from tpuflow.models import answer_metrics

CHOSEN_PROCESSORS = ("table", "text", "molecules")  # that a custom model or task may name


@dataclass(frozen=True)
class ModelEntry:
    location: str
    tasks: tuple[str, ...] = ("classify", "regress", "tag")  # the first is the default
    hub: str = ""  # the module that speaks of it in Hugging Face's terms
    processor: str = "table"  # for a task that leaves it to the model
    quantizes: bool = False
    shares_rows: bool = False  # whether the plan may have several devices work on one row
    learning_rate: float = NEW_MODEL_RATE  # from scratch, at its default size


MODELS = {
    "mlp": ModelEntry("tpuflow.models.mlp:Mlp", learning_rate=4e-3),
    "cnn": ModelEntry("tpuflow.models.cnn:Cnn"),
    "resnet": ModelEntry("tpuflow.models.resnet.model:Resnet", hub="tpuflow.models.resnet.hub"),
    "vit": ModelEntry("tpuflow.models.vit.model:Vit", hub="tpuflow.models.vit.hub"),
    "decoder": ModelEntry(
        "tpuflow.models.decoder.model:Decoder",
        ("language",),
        "tpuflow.models.decoder.hub",
        quantizes=True,
        shares_rows=True,
    ),
    "bert": ModelEntry(
        "tpuflow.models.bert.model:Bert",
        ("classify", "regress", "tag", "masked", "contacts"),
        "tpuflow.models.bert.hub",
        "text",
        quantizes=True,
    ),
    "t5": ModelEntry(
        "tpuflow.models.t5.model:T5", ("seq2seq",), "tpuflow.models.t5.hub", quantizes=True
    ),
    "dlrm": ModelEntry("tpuflow.models.dlrm:Dlrm", ("recommend",)),
    "gnn": ModelEntry("tpuflow.models.gnn:Gnn", processor="molecules"),
}


@dataclass(frozen=True)
class Metric:
    higher_is_better: bool
    is_share: bool = False
    guard: str = ""  # that must beat the baseline too, where a model can do so in this by luck

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1


@dataclass(frozen=True)
class TaskEntry:
    location: str
    metrics: Mapping[str, Metric]  # the first is the one that models are judged by, unless set
    processor: str = ""
    needs_labels: bool = True  # else it has them only if data.label is set
    couples_rows: bool = False  # so that a batch cannot be done in microbatches
    learns_numbers: bool = False
    learns_tags: bool = False
    takes_several_labels: bool = False
    options: tuple[str, ...] = ()  # under `task_options`
    generates: bool = False
    has_guess: bool = False  # a plain one as its baseline. Else that is the untrained model
    adam_beta2: float = 0.999
    extends: str = ""  # the task that one of the user's own builds on
    # The further models that it calls: a stored one's folder, or nothing for the starting weights.
    frozen: Mapping[str, str] = field(default_factory=dict)


_SHARE, _ERROR = Metric(higher_is_better=True, is_share=True), Metric(higher_is_better=False)
_LUCKY = Metric(higher_is_better=True, is_share=True, guard="roc_auc")
_OF_SCORES = {"loss": _ERROR, "roc_auc": _SHARE, "pr_auc": _LUCKY}
_OF_SCORES |= {"precision": _LUCKY, "recall": _LUCKY}
_OF_SCORES |= {"calibration_error": Metric(higher_is_better=False, guard="roc_auc")}
_OF_LOSSES = dict.fromkeys(("pinball", "gamma_deviance", "poisson_deviance"), _ERROR)
_OF_LISTS = {
    name + among: _SHARE
    for among in ("", "_new_users", "_new_items")
    for name in ("recall", "ndcg")
}
_OF_TOKENS = {"loss": _ERROR, "perplexity": _ERROR, "accuracy": _SHARE}
_SHORT_MEMORY = 0.95  # a longer one lets the loss of large models spike
TASKS = {
    "classify": TaskEntry(
        "tpuflow.models.tasks.classify:Classify",
        {"accuracy": _SHARE, "macro_f1": _SHARE, **_OF_SCORES, "f1": _LUCKY},
        has_guess=True,
        options=("class_weights", "positive", "threshold"),
    ),
    "tag": TaskEntry(
        "tpuflow.models.tasks.tag:Tag",
        {"micro_f1": _LUCKY, "macro_f1": _LUCKY, "accuracy": _SHARE, **_OF_SCORES},
        has_guess=True,
        learns_tags=True,
        takes_several_labels=True,
        options=("separator", "threshold"),
    ),
    "regress": TaskEntry(
        "tpuflow.models.tasks.regress:Regress",
        {"r2": _SHARE, "rmse": _ERROR, "mae": _ERROR, **_OF_LOSSES},
        has_guess=True,
        learns_numbers=True,
        takes_several_labels=True,
        options=("loss", "quantiles"),
    ),
    "language": TaskEntry(
        "tpuflow.models.tasks.language:Language",
        _OF_TOKENS,
        "documents",
        generates=True,
        adam_beta2=_SHORT_MEMORY,
    ),
    "masked": TaskEntry(
        "tpuflow.models.tasks.masked:Masked", _OF_TOKENS, "passages", adam_beta2=_SHORT_MEMORY
    ),
    "seq2seq": TaskEntry(
        "tpuflow.models.tasks.seq2seq:Seq2Seq",
        _OF_TOKENS,
        "pairs",
        generates=True,
        adam_beta2=_SHORT_MEMORY,
    ),
    "recommend": TaskEntry(
        "tpuflow.models.tasks.recommend:Recommend",
        {"hit_rate": _SHARE, **_OF_LISTS, "rmse": _ERROR},
        "interactions",
        options=("liked_above", "k"),
        has_guess=True,
        learns_numbers=True,
    ),
    "contacts": TaskEntry(
        "tpuflow.models.tasks.contacts:Contacts",
        {"precision": _SHARE, "loss": _ERROR},
        "structures",
    ),
}


def model_entry(name: str) -> ModelEntry:
    if user_code.is_reference(name):
        return ModelEntry(name, tuple(TASKS))
    if name not in MODELS:
        hint = suggest(name, [*MODELS, "package.module:Class"])
        hint = "Name trained weights in model.init_from." if name.startswith("hf:") else hint
        raise InputError(f"model.name: unknown model {name!r:.80}. {hint}")
    return MODELS[name]


def model_class(name: str) -> Any:
    if user_code.is_reference(name):
        return importlib.import_module("tpuflow.models.custom").module_class(name)
    return pkgutil.resolve_name(model_entry(name).location)


def config_class(name: str) -> Any:
    if user_code.is_reference(name):
        return importlib.import_module("tpuflow.models.custom").config_class(name)
    return model_class(name).Config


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


def plain_task(name: str) -> str:
    """The built-in task that a custom one extends, and any other as it is."""
    return name and (task_entry(name).extends or name)


def task_for(model: str, task: str) -> str:
    """Return the task that the settings name, or else the model's own."""
    tasks, plain = model_entry(model).tasks, task
    if task and user_code.is_reference(task):  # one that extends nothing has rows like these
        plain = task_entry(task).extends or "classify"
    if plain and task_entry(plain) and plain not in tasks:
        able = " or ".join(name for name, entry in MODELS.items() if plain in entry.tasks)
        raise InputError(f"task: {model} cannot do {task}. Use the task {tasks[0]}, or {able}.")
    return task or tasks[0]


def processor_of(model: str, task: str) -> str:
    """Return a built-in one's name, or a custom one as `module:Class`. This imports custom code."""
    task = task_for(model, task)
    fixed, named = TASKS.get(plain_task(task)), set[str]()
    for key, reference in (("model.name", model), ("task", task)):
        if user_code.is_reference(reference):
            named |= {_processor_in(reference, key)} - {""}
    if fixed and fixed.processor:
        named.add(fixed.processor)
    elif not user_code.is_reference(model):
        named.add(model_entry(model).processor)
    if len(named) > 1:
        raise InputError(
            f"task: {model} and {task} need the processors {' and '.join(sorted(named))}, and a "
            "run has one. Remove a class's attribute `processor`, or choose another model or task."
        )
    return named.pop() if named else "table"


def _processor_in(reference: str, key: str) -> str:
    found = getattr(user_code.find(reference, key), "processor", "")
    if isinstance(found, type):
        return f"{found.__module__}:{found.__name__}"
    if found not in ("", *CHOSEN_PROCESSORS):
        raise InputError(
            f"{key}: the processor of {reference} should be a class, or one of "
            f"{', '.join(CHOSEN_PROCESSORS)}."
        )
    return found


def judged_metric(settings: Settings, suited: str = "", task: str = "") -> tuple[str, Metric]:
    """Return the metric that `promote.metric` names, or the model's own, or the task's first."""
    entry = task_entry(task := task or settings.task)
    metrics, of_answers = dict(entry.metrics), answer_metrics.asked(settings)
    if of_answers and not entry.generates:
        key = "evaluate.metrics" if settings.evaluate.metrics else "promote.metric"
        raise InputError(
            f"{key}: {min(of_answers)} is for generated answers. Remove it: {task} always has "
            f"{', '.join(metrics)}."
        )
    if taken := min(of_answers.keys() & metrics.keys(), default=""):
        raise InputError(f"evaluate.metrics: {task} has its own {taken}. Rename the function.")
    metrics |= {
        n: Metric(True, is_share=it in answer_metrics.METRICS) for n, it in of_answers.items()
    }
    name = answer_metrics.name_of(settings.promote.metric) or suited or next(iter(metrics))
    if name not in metrics:
        raise InputError(
            f"promote.metric: {task} has no metric {name!r:.80}. {suggest(name, list(metrics))}"
        )
    return name, metrics[name]

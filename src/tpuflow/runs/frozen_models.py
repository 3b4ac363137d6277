"""The models that a custom task calls beside the one that it trains, such as a teacher."""

import os

from tpuflow.config.settings import Settings
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.schema import Preprocessing
from tpuflow.models.catalogue import task_entry
from tpuflow.models.spec import ModelSpec
from tpuflow.runs.registry import Model, open_model

_FITTED = ("classes", "scales", "quantiles", "vocabularies", "fitted", "target", "lookups")


def stored_models(settings: Settings) -> dict[str, Model]:
    models = {}
    for name, place in task_entry(settings.task).frozen.items():
        is_whole = os.path.isabs(place) or not storage.is_local(place)
        try:
            if place:
                models[name] = open_model(
                    place if is_whole else storage.join(settings.storage, place)
                )
        except InputError as error:
            raise InputError(f"task: its frozen model {name}: {error}") from None
    return models


def frozen_specs(settings: Settings, learnt: Preprocessing) -> dict[str, ModelSpec | None]:
    """A task hands them its own batches, so they must have read their rows in the same way."""
    specs = {name: model.spec for name, model in stored_models(settings).items()}
    for name, spec in specs.items():
        theirs = spec.preprocessing
        is_text = bool(learnt.row.tokenizer) and learnt.row.length <= theirs.row.length
        odd = [
            key
            for key in _FITTED
            if getattr(theirs, key) and getattr(learnt, key) not in ((), None, getattr(theirs, key))
        ]
        if theirs.row.tokenizer != learnt.row.tokenizer or not (is_text or theirs.reads(learnt)):
            odd = ["inputs"]
        if odd:
            raise InputError(
                f"task: its frozen model {name} was trained with other {odd[0]} than this data "
                "gives. Train both on the same data, with the same data settings."
            )
    return {name: specs.get(name) for name in task_entry(settings.task).frozen}


def frozen_fingerprints(settings: Settings) -> dict[str, str]:
    stored, names = stored_models(settings), task_entry(settings.task).frozen
    return {
        f"frozen.{name}": stored[name].identity if name in stored else "start" for name in names
    }

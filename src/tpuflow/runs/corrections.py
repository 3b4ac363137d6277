"""Gives a model of 0.1.0 what that version did not read of the published one it was tuned from."""

from typing import Any

from tpuflow.core import storage
from tpuflow.core.json_file import read_object
from tpuflow.core.layout import Layout
from tpuflow.models import catalogue
from tpuflow.models.spec import ModelSpec
from tpuflow.runs import published_files

_KEY = "model.init_from"


def source_folder(uri: str, init_from: str) -> str:
    """Of a model from the Hub, the storage has kept the config.json alone."""
    return published_files.weights_folder(Layout(uri.rsplit("/", 3)[0]), init_from)


def source_config(uri: str, init_from: str) -> dict[str, Any]:
    return read_object(_KEY, storage.join(source_folder(uri, init_from), "config.json"))


def corrected(spec: ModelSpec, uri: str, init_from: str) -> ModelSpec:
    if spec.task not in catalogue.TASKS or not spec.preprocessing.row.is_packed:
        return spec
    folder, config = source_folder(uri, init_from), source_config(uri, init_from)
    if not catalogue.TASKS[spec.task].generates:
        pooling = published_files.pooling_of(_KEY, folder) if config else {}
        pooling.pop("unpooled", None)  # it goes on giving the mean, as it always has
        return spec.model_copy(update={"options": spec.options | pooling})
    has_own = storage.is_file(storage.join(folder, "generation_config.json"))
    place = folder if has_own else storage.join(uri, "tokenizer")
    generation = {"generation": published_files.generation_of(_KEY, place, config)}
    return spec.model_copy(
        update={"preprocessing": spec.preprocessing.model_copy(update=generation)}
    )

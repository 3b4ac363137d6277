"""All that it takes to build a model again, apart from its weights."""

import pkgutil
from typing import Any

from pydantic import JsonValue

from tpuflow.core.errors import InputError, suggest
from tpuflow.core.manifests import Record
from tpuflow.core.schema import Preprocessing
from tpuflow.core.settings import ModelSettings, Settings
from tpuflow.core.validation import validate
from tpuflow.models import catalogue
from tpuflow.models.contracts import ModelConfig, Task


class ModelSpec(Record):
    task: str
    name: str
    options: dict[str, JsonValue]  # every one, so that a later default cannot change the model
    preprocessing: Preprocessing

    def make_task(self) -> Task:
        return _make_task(self.task, self.preprocessing)

    def make_model(self, dtype: Any, rngs: Any) -> Any:
        kind = catalogue.model_class(self.name)
        config = kind.Config.model_validate(self.options)
        return kind(config, self.make_task().signature, dtype=dtype, rngs=rngs)


def model_config(model: ModelSettings) -> ModelConfig:
    """Check `model.size` and `model.options`, which needs no data."""
    kind = catalogue.model_class(model.name)
    if model.size and model.size not in kind.SIZES:
        raise InputError(
            f"model.size: {model.name} has no size {model.size!r:.80}. "
            f"{suggest(model.size, list(kind.SIZES))}"
        )
    return validate(kind.Config, kind.SIZES.get(model.size, {}) | model.options, "model.options.")


def specify(settings: Settings, preprocessing: Preprocessing) -> ModelSpec:
    signature = _make_task(settings.task, preprocessing).signature
    return ModelSpec(
        task=settings.task,
        name=settings.model.name,
        options=model_config(settings.model).fit(signature).model_dump(mode="json"),
        preprocessing=preprocessing,
    )


def _make_task(name: str, preprocessing: Preprocessing) -> Task:
    return pkgutil.resolve_name(catalogue.task_entry(name).location)(preprocessing)

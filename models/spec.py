"""All that it takes to build a model again, apart from its weights."""

import pkgutil
from typing import Any

from pydantic import JsonValue

from tpuflow.config.settings import ModelSettings, Settings
from tpuflow.core import user_code
from tpuflow.core.errors import InputError, suggest
from tpuflow.core.manifests import Record
from tpuflow.core.schema import Preprocessing
from tpuflow.core.validation import validate
from tpuflow.models import catalogue
from tpuflow.models.contracts import ModelConfig, Task

Options = dict[str, JsonValue]


class ModelSpec(Record):
    task: str
    name: str
    options: Options  # every one, so that a later default cannot change the model
    preprocessing: Preprocessing

    @property
    def form(self) -> catalogue.Form:
        return catalogue.form_of(self.name, self.task)

    def make_task(self) -> Task:
        return _make_task(self.task, self.preprocessing)

    def without_lora(self) -> "ModelSpec":
        if not self.options.get("lora_rank"):
            return self
        return self.model_copy(update={"options": self.options | {"lora_rank": 0}})

    def make_config(self) -> Any:
        return catalogue.model_class(self.name).Config.model_validate(self.options)

    def make_model(self, dtype: Any, rngs: Any) -> Any:
        kind = catalogue.model_class(self.name)
        return kind(self.make_config(), self.make_task().signature, dtype=dtype, rngs=rngs)


def model_config(model: ModelSettings, inherited: Options | None = None) -> ModelConfig:
    """Check the model's settings, which needs no data. `inherited` are those of `init_from`."""
    kind = catalogue.model_class(model.name)
    if model.size and model.size not in kind.SIZES:
        raise InputError(
            f"model.size: {model.name} has no size {model.size!r:.80}. "
            f"{suggest(model.size, list(kind.SIZES))}"
        )
    if model.name in catalogue.MODELS and {"lora_rank", "lora_alpha"} & set(model.options):
        raise InputError("model.options: LoRA is set in model.lora.rank and model.lora.alpha.")
    base = kind.SIZES.get(model.size, {}) if inherited is None else inherited
    options = kind.Config.changed(base, model.options)
    if model.lora.rank:
        if "lora_rank" not in kind.Config.model_fields:
            raise InputError(f"model.lora: {model.name} cannot use LoRA. Remove it.")
        options = options | {"lora_rank": model.lora.rank, "lora_alpha": model.lora.alpha}
    return validate(kind.Config, options, "model.options.")


def specify(
    settings: Settings, preprocessing: Preprocessing, inherited: Options | None = None
) -> ModelSpec:
    task = catalogue.task_for(settings.model.name, settings.task)
    signature = _make_task(task, preprocessing).signature
    return ModelSpec(
        task=task,
        name=settings.model.name,
        options=model_config(settings.model, inherited).fit(signature).model_dump(mode="json"),
        preprocessing=preprocessing,
    )


def _make_task(name: str, preprocessing: Preprocessing) -> Task:
    if user_code.is_reference(name):
        return pkgutil.resolve_name("tpuflow.models.tasks.custom:CustomTask")(name, preprocessing)
    return pkgutil.resolve_name(catalogue.task_entry(name).location)(preprocessing)

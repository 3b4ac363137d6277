"""All that it takes to build a model again, apart from its weights."""

import functools
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import JsonValue

from tpuflow.config.settings import ModelSettings, Settings
from tpuflow.core import user_code
from tpuflow.core.errors import InputError, suggest
from tpuflow.core.manifests import Record
from tpuflow.core.schema import Preprocessing
from tpuflow.core.validation import validate
from tpuflow.models import catalogue
from tpuflow.models.contracts import Calibration, ModelConfig

if TYPE_CHECKING:
    from tpuflow.models.tasks.base import Task

Options = dict[str, JsonValue]


class ModelSpec(Record):
    task: str
    name: str
    options: Options  # every one, so that a later default cannot change the model
    preprocessing: Preprocessing
    frozen: dict[str, "ModelSpec | None"] = {}  # that the task calls. None is this one, as it began
    calibration: Calibration | None = None  # that validation has given these weights

    @property
    def processor(self) -> str:
        return self.preprocessing.row.processor or catalogue.processor_of(self.name, self.task)

    def make_task(self) -> "Task":
        task = _make_task(self.task, self.preprocessing)
        return task.calibrated(self.calibration.arrays()) if self.calibration else task

    def without_lora(self) -> "ModelSpec":
        if not self.options.get("lora_rank"):
            return self
        return self.model_copy(update={"options": without_lora(self.options)})

    def make_config(self) -> Any:
        return catalogue.config_class(self.name).model_validate(self.options)

    def make_model(self, dtype: Any, runtime: Any, rngs: Any, task: "Task | None" = None) -> Any:
        from tpuflow.models.building import build  # which imports JAX

        kind, config = catalogue.model_class(self.name), self.make_config()
        bind = functools.partial(self.bind_new, dtype=dtype, runtime=runtime, rngs=rngs)
        module = build(kind, config, task or self.make_task(), dtype, runtime, rngs, bind)
        config.check_module(module)
        return module

    def bind_new(self, module: Any, key: Any, *, dtype: Any, runtime: Any, rngs: Any) -> Any:
        """With frozen models whose weights are made up, to run the task on shapes."""
        from tpuflow.models.calling import Bound

        frozen = {
            name: Bound(it.make_model(dtype, runtime, rngs) if it else module, runtime, None)
            for name, it in self.frozen.items()
        }
        return Bound(module, runtime, key, frozen)


def without_lora(options: Options) -> Options:
    return {key: value for key, value in options.items() if not key.startswith("lora_")}


def model_config(
    model: ModelSettings, inherited: Options | None = None, held: str = "float32"
) -> ModelConfig:
    """Check the model's settings, which needs no data. `inherited` are those of `init_from`, and
    `held` is what `model.lora.base: auto` comes to."""
    config = catalogue.config_class(model.name)
    sizes = getattr(catalogue.model_class(model.name), "SIZES", {})
    if model.size and model.size not in sizes:
        raise InputError(
            f"model.size: {model.name} has no size {model.size!r:.80}. "
            f"{suggest(model.size, list(sizes))}"
        )
    if model.name in catalogue.MODELS and model.options != without_lora(model.options):
        raise InputError("model.options: LoRA is set in model.lora, as in model.lora.rank.")
    base = sizes.get(model.size, {}) if inherited is None else config.ABSENT | inherited
    options = config.changed(base, model.options)
    if (lora := model.lora).rank:
        if "lora_rank" not in config.model_fields:
            raise InputError(f"model.lora: {model.name} cannot use LoRA. Remove it.")
        from tpuflow.models.layers.lora import targets_in  # which imports JAX

        options = options | {
            "lora_rank": lora.rank,
            "lora_alpha": lora.alpha,
            "lora_dropout": lora.dropout or 0,
            "lora_targets": targets_in(lora.targets),
            "lora_base": held if lora.base == "auto" else lora.base,
        }
    return validate(config, options, "model.options.")


def specify(
    settings: Settings,
    preprocessing: Preprocessing,
    inherited: Options | None = None,
    frozen: Mapping[str, ModelSpec | None] | None = None,
    held: str = "",
) -> ModelSpec:
    task = catalogue.task_for(settings.model.name, settings.task)
    config = model_config(settings.model, inherited, held or settings.compute_dtype).fit(
        _make_task(task, preprocessing).signature
    )
    spec = ModelSpec(
        task=task,
        name=settings.model.name,
        options=config.model_dump(mode="json"),
        preprocessing=preprocessing,
        frozen=dict(frozen or {}),
    )
    if user_code.is_reference(spec.name) or user_code.is_reference(task):
        return pkgutil.resolve_name("tpuflow.models.trial:tried")(spec)  # which imports JAX
    return spec


def _make_task(name: str, preprocessing: Preprocessing) -> "Task":
    task = pkgutil.resolve_name(catalogue.task_entry(name).location)(preprocessing)
    if user_code.is_reference(name):
        task.extend(name)
    return task

"""Before any chip is asked for: brings the weights into storage, and checks that they fit."""

import re
from collections.abc import Mapping
from typing import Any

from tpuflow.checkpoints import safetensors
from tpuflow.checkpoints.catalogue import checkpoints
from tpuflow.checkpoints.pretrained import categories, peft_adapter
from tpuflow.checkpoints.pretrained.end_tokens import check_can_end
from tpuflow.checkpoints.pretrained.finding import KEY
from tpuflow.checkpoints.safetensors import Tensor
from tpuflow.config import hub
from tpuflow.core import progress, storage
from tpuflow.core.errors import InputError
from tpuflow.core.layout import Layout
from tpuflow.core.schema import LOG_LOSSES, Preprocessing, Scale
from tpuflow.data.id_lookups import have_same_ids
from tpuflow.data.text.chat_tokenizer import ChatTokenizer
from tpuflow.engine.network import is_head, is_pooler, on_one_cpu, weight_shapes
from tpuflow.models import catalogue, hub_mapping
from tpuflow.models.layers.lora import is_adapter
from tpuflow.models.spec import ModelSpec, specify
from tpuflow.models.tasks.options import settled
from tpuflow.runs.artifacts import Pretrained, Run
from tpuflow.runs.frozen_models import frozen_specs
from tpuflow.runs.published_files import weights_folder
from tpuflow.runs.registry import Model, open_model

COMPARED_ROWS = 1024
UNSCALED = Scale(mean=(0,), deviation=(1,))


def spec_of(run: Run, preprocessing: Preprocessing) -> ModelSpec:
    """Return the model that the run trains on data of this kind."""
    pretrained, options = run.pretrained, run.settings.task_options
    is_open = options.loss == "auto" and not options.quantiles
    changes: dict[str, Any] = {"generation": pretrained.generation if pretrained else {}}
    if run.settings.model.name not in catalogue.MODELS:  # which has no towers for them
        changes["uses_features"] = False
    if pretrained and pretrained.format == "tpuflow":
        changes |= _inherited(run, open_model(pretrained.location), preprocessing)
    elif pretrained and pretrained.task == "regress" == run.settings.task:
        if (is_open or options.loss == "squared") and not preprocessing.targets:  # its head is kept
            changes |= {"target": UNSCALED, "loss": "squared"}
    elif pretrained and pretrained.format == "orbax":
        changes |= {"loss": "squared"} if is_open else {}  # as its head has
    elif pretrained and sorted(pretrained.classes) == sorted(preprocessing.classes):
        changes |= {"classes": pretrained.classes}
    preprocessing = settled(
        run.settings, preprocessing.model_copy(update=changes), run.had_rare_class
    )
    inherited = pretrained.options if pretrained else None
    has_new_defaults = catalogue.config_class(run.settings.model.name).ABSENT
    for saved in checkpoints(run)[-1:] if run.run_id and has_new_defaults else ():
        inherited = saved.spec.options  # whatever the defaults have become since
    frozen = frozen_specs(run.settings, preprocessing)
    return specify(run.settings, preprocessing, inherited, frozen, _base_type(run))


def _base_type(run: Run) -> str:
    """What `model.lora.base: auto` comes to, where the type of computing does not decide."""
    for saved in checkpoints(run)[-1:] if run.run_id and run.settings.model.lora.rank else ():
        return str(saved.spec.options.get("lora_base", "float32"))
    origin = run.pretrained and (run.pretrained.format, run.pretrained.dtype)
    return "bfloat16" if origin == ("hf", "bfloat16") else ""


def _inherited(run: Run, model: Model, learnt: Preprocessing) -> dict[str, Any]:
    """What the weights of a stored model expect."""
    earlier, lookups = model.spec.preprocessing, learnt.lookups
    if earlier.lookups != lookups and not have_same_ids(model.lookups, run.layout.lookups(lookups)):
        raise InputError(f"{KEY}: its tables are for the ids of other data. Train a new model.")
    kept = ["scales", "quantiles", "vocabularies", "category_counts", "fitted", "uses_features"]
    loss = earlier.loss if earlier.loss != "quantile" else learnt.loss
    now = settled(run.settings, learnt.model_copy(update={"loss": loss}), run.had_rare_class)
    if earlier.target and learnt.target and _head_of(earlier) == _head_of(now):
        kept += ["target", "loss"]
    if catalogue.task_entry(model.spec.task).learns_tags and earlier.classes == learnt.classes:
        kept += ["shares"]
    found = {key: getattr(earlier, key) for key in kept}
    for saved in checkpoints(run)[-1:] if run.run_id else ():
        return found | saved.spec.preprocessing.model_dump(
            include={"vocabularies", "category_counts"}
        )
    can_grow = categories.weights_by_category(model.spec.name) and learnt.category_counts
    return found | (categories.grown(earlier, learnt) if can_grow else {})


def starts_whole(run: Run, spec: ModelSpec) -> bool:
    """Whether `model.init_from` can do the task as it is."""
    if run.pretrained and run.pretrained.format == "orbax":
        return {*filter(is_head, weight_shapes(spec))} <= {*_in_orbax(run.pretrained, spec)}
    if not (pretrained := run.pretrained) or pretrained.format == "hf":
        return bool(pretrained and keeps_head(pretrained.task, pretrained.classes, spec))
    return shares_head(open_model(pretrained.location).spec, spec)


def keeps_head(task: str, classes: tuple[str, ...], spec: ModelSpec) -> bool:
    """Whether a published head that was made for such a task serves the model."""
    return _is_task(task, spec) and _head_of(spec.preprocessing) == (classes, (), False, ())


def shares_head(earlier: ModelSpec, spec: ModelSpec) -> bool:
    is_alike = _head_of(earlier.preprocessing) == _head_of(spec.preprocessing)
    return is_alike and _is_task(earlier.task, spec)


def _is_task(task: str, spec: ModelSpec) -> bool:
    return catalogue.plain_task(task) == catalogue.plain_task(spec.task)


def _head_of(learnt: Preprocessing) -> tuple[object, ...]:
    """All that decides what its outputs mean."""
    return learnt.classes, learnt.targets, learnt.loss in LOG_LOSSES, learnt.levels


def _in_orbax(pretrained: Pretrained, spec: ModelSpec) -> list[str]:
    from tpuflow.checkpoints.pretrained import plain_orbax  # which takes seconds to import Orbax

    return plain_orbax.names_in(pretrained.location, on_one_cpu(spec))


def stage(layout: Layout, pretrained: Pretrained, spec: ModelSpec) -> None:
    if pretrained.format == "orbax":
        _in_orbax(pretrained, spec)
        return
    if pretrained.format == "tpuflow":
        inherited_names(open_model(pretrained.location).spec, spec)
        return
    folder, adapter = weights_folders(layout, pretrained)
    if folder != pretrained.location:
        _download(pretrained.location, folder)
    terms, tensors = catalogue.hub_terms(spec.name), listed_tensors(spec, folder, adapter)
    with_head = keeps_head(pretrained.task, pretrained.classes, spec)
    found = tensors_of(spec, tensors, with_head, bool(adapter))
    for name in sorted(tensors.keys() - {name for names in found.values() for name in names}):
        if ".lora_" in name:
            raise InputError(
                f"{KEY}: its adapter has {name!r:.100}, and only the layers' projections can have "
                "one here. Merge it with PEFT's merge_and_unload, and name the result."
            )
        is_copy = name in terms.COPIES and _equal(tensors[name], tensors[terms.COPIES[name]])
        if not is_copy and not re.fullmatch(terms.UNUSED, name):
            raise InputError(
                f"{KEY}: its tensor {name!r:.100} has no place in the model that its config.json "
                "and model.options describe. Make them agree."
            )
    has_turns = spec.preprocessing.has_answers and spec.name == "decoder"
    if spec.options.get("lora_rank") and has_turns:
        [head] = found.get("head", found["embed"]).values()
        check_can_end(ChatTokenizer(layout, spec.preprocessing.row.tokenizer), head)


def weights_folders(layout: Layout, pretrained: Pretrained) -> tuple[str, str]:
    """That of the model, and that of its adapter if it has one."""
    adapter = pretrained.adapter.location if pretrained.adapter else ""
    return weights_folder(layout, pretrained.location), weights_folder(layout, adapter)


def listed_tensors(spec: ModelSpec, folder: str, adapter: str = "") -> dict[str, Tensor]:
    terms = catalogue.hub_terms(spec.name)
    tensors = {terms.bare_name(name): t for name, t in safetensors.list_tensors(folder).items()}
    tensors |= peft_adapter.tensors_in(adapter, spec.name) if adapter else {}
    stand_ins = getattr(terms, "STAND_INS", {}).items()
    return {name: tensors[other] for name, other in stand_ins if other in tensors} | tensors


def tensors_of(
    spec: ModelSpec, tensors: Mapping[str, Tensor], with_head: bool, with_adapters: bool = False
) -> dict[str, dict[str, Tensor]]:
    """Return the tensor, or the layers' tensors, of each weight but the new ones."""
    terms, config, found = catalogue.hub_terms(spec.name), spec.make_config(), {}
    for weight, shape in weight_shapes(spec).items() if with_adapters else ():
        if is_adapter(weight):
            names = peft_adapter.tensor_names(terms, config, weight)
            for name in names:
                _check(name, tensors.get(name), shape[1:])
            found[weight] = {name: tensors[name] for name in names}
    for weight, shape in weight_shapes(spec.without_lora()).items():
        if is_head(weight) and not with_head:
            continue
        names = terms.tensor_names(config, weight)
        if is_pooler(weight) and names not in tensors and not with_head:
            continue
        names, shape = ([names], shape) if isinstance(names, str) else (names, shape[1:])
        shape = hub_mapping.tensor_shape(terms, config, weight, shape)
        for name in names:
            _check(name, tensors.get(name), shape)
        found[weight] = {name: tensors[name] for name in names}
    return found


def inherited_names(earlier: ModelSpec, spec: ModelSpec) -> list[str]:
    """All weights but those of LoRA, and of a head that does not serve the new model."""
    before, now = weight_shapes(earlier.without_lora()), weight_shapes(spec.without_lora())
    for name in before.keys() & categories.weights_by_category(spec.name):
        before[name] = now[name][:1] + before[name][1:]
    names = list(now | before)
    if not shares_head(earlier, spec):
        outputs = (earlier.make_task().signature.outputs,), (spec.make_task().signature.outputs,)
        # Besides `head`, what only one of the tasks has, and what has a number for each output.
        names = [
            name
            for name in names
            if not is_head(name)
            and (earlier.task == spec.task or (name in before and name in now))
            and (
                before.get(name) == now.get(name)
                or (before.get(name, ())[-1:], now.get(name, ())[-1:]) != outputs
            )
        ]
    if wrong := [name for name in names if before.get(name) != now.get(name)]:
        raise InputError(
            f"model.options: give {wrong[0]} the shape {now.get(wrong[0])}, but in {KEY} it has "
            f"{before.get(wrong[0])}. Remove the options that change the model's shape."
        )
    return names


def _check(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if not tensor and ".lora_" in name:
        raise InputError(
            f"{KEY}: its adapter has no {name}, and every layer must have the same. Merge it with "
            "PEFT's merge_and_unload, and name the result."
        )
    if not tensor:
        raise InputError(f"{KEY}: the tensor {name} is missing. Save or fetch the model again.")
    if tensor.dtype not in safetensors.DTYPES:
        raise InputError(
            f"{KEY}: {name} holds {tensor.dtype!s:.20} values. Use a model that is not quantised."
        )
    if tensor.shape != shape:
        raise InputError(
            f"{KEY}: {name} has the shape {tensor.shape}, but its config.json and model.options "
            f"give {shape}. Make them agree."
        )


def _download(location: str, folder: str) -> None:
    if not storage.is_file(storage.join(folder, "config.json")):
        described = hub.describe(KEY, location)[0]
        files = safetensors.file_names(described)
        for number, file in enumerate(files, 1):
            if not storage.is_file(storage.join(folder, file)):
                progress.note(f"Fetching {file} ({number} of {len(files)})")
                hub.copy(KEY, location, file, storage.join(folder, file))
        for file in (safetensors.INDEX_FILE, "config.json"):
            if storage.is_file(storage.join(described, file)):
                storage.copy(storage.join(described, file), storage.join(folder, file))


def _equal(one: Tensor, other: Tensor) -> bool:
    rows = other.shape[0]
    spans = ((first, min(rows, first + COMPARED_ROWS)) for first in range(0, rows, COMPARED_ROWS))
    return (one.dtype, one.shape) == (other.dtype, other.shape) and all(
        one.read(*span).tobytes() == other.read(*span).tobytes() for span in spans
    )

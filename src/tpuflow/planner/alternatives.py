"""Changes that would let a job fit, the least drastic first."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tpuflow.config import availability
from tpuflow.config.settings import MeshSettings, Settings
from tpuflow.config.settings_file import settings_from
from tpuflow.core.schema import TEXT
from tpuflow.planner import search, slices
from tpuflow.planner.compiler import Compiler
from tpuflow.planner.estimate import estimate_of
from tpuflow.planner.search import Selection
from tpuflow.planner.workload import Workload, with_length
from tpuflow.runs.plan import Alternative

SHORTEST, LORA_RANK = 128, 16
TRIES = 2  # of each kind, by the compiler


class _Idea(NamedTuple):
    description: str
    changes: dict[str, Any]
    selection: Selection | None


def alternatives(
    settings: Settings, workload: Workload, target: str, compiler: Compiler | None
) -> tuple[Alternative, ...]:
    freed = _freed(settings)
    kinds = (_on_auto, _larger_slice, _other_chip, _shorter_rows, _with_lora)
    found = (_first(kind(settings, freed, workload, target), compiler) for kind in kinds)
    return tuple(filter(None, found))


def _first(ideas: Iterable[_Idea], compiler: Compiler | None) -> Alternative | None:
    hopeful = (idea for idea in ideas if idea.selection and search.is_comfortable(idea.selection))
    for description, changes, selection in itertools.islice(hopeful, TRIES):
        assert selection
        if (selection := search.confirm(selection, compiler) if compiler else selection).fits:
            return Alternative(
                **dict(estimate_of(selection)), description=description, changes=changes
            )
    return None


def _freed(settings: Settings) -> dict[str, Any]:
    """The changes that give up the user's own choices."""
    train = settings.train
    given = {"mesh": train.mesh != MeshSettings(), "remat": train.remat != "auto"}
    given["accumulation"] = bool(train.accumulation)
    return {f"train.{key}": "auto" for key, is_given in given.items() if is_given}


def _changed(settings: Settings, changes: dict[str, Any]) -> Settings:
    return settings_from(settings.model_dump(), changes.items())


def _on_auto(
    settings: Settings, freed: dict[str, Any], workload: Workload, _: str
) -> Iterator[_Idea]:
    singly = [{key: value} for key, value in freed.items()] if len(freed) > 1 else []
    for changes in [*singly, freed] if freed else ():
        found = search.estimate(_changed(settings, changes), workload)
        yield _Idea("Let the plan choose", changes, found)


def _larger_slice(
    settings: Settings, freed: dict[str, Any], workload: Workload, target: str
) -> Iterator[_Idea]:
    slice_, batch_size = settings.hardware, settings.train.global_batch
    # Each size is tried with this batch, before any is with a batch that has a row for each device.
    for rows in (batch_size, *(2**n for n in range(batch_size.bit_length(), 13))):
        changes = freed | ({"train.batch_size": rows} if rows != batch_size else {})
        for found in slices.on_each_size(
            _changed(settings, changes), workload, slice_.chip, target
        ):
            if found.settings.hardware.chips > slice_.chips:
                moved = {"accelerator": found.settings.accelerator} | changes
                yield _Idea(f"The smallest {slice_.chip.name} that takes it", moved, found)


def _other_chip(
    settings: Settings, freed: dict[str, Any], workload: Workload, target: str
) -> Iterator[_Idea]:
    chips = (chip for chip in availability.choosable(settings) if chip != settings.hardware.chip)
    best = slices.best_of_each(_changed(settings, freed), workload, chips, target)
    for found in sorted(best, key=slices.preference):
        changes = {"accelerator": found.settings.accelerator} | freed
        yield _Idea("The cheapest other chip", changes, found)


def _shorter_rows(
    settings: Settings, _: dict[str, Any], workload: Workload, __: str
) -> Iterator[_Idea]:
    spec = workload.spec
    inputs = spec.preprocessing.row.inputs
    length = inputs[TEXT].shape[-1] if spec.preprocessing.row.is_packed else 0
    while (length := length // 2) >= SHORTEST:
        changes = {"data.length": length}
        shorter = Workload(with_length(spec, length), settings.train, workload.timings)
        found = search.estimate(_changed(settings, changes), shorter)
        yield _Idea("Shorter rows", changes, found)
        if not found or found.candidate.memory["activations"] < found.candidate.bytes / 100:
            return  # the rows are not what takes the room


def _with_lora(
    settings: Settings, _: dict[str, Any], workload: Workload, __: str
) -> Iterator[_Idea]:
    spec, changes = workload.spec, {"model.lora.rank": LORA_RANK}
    if spec.options.get("lora_rank") == 0:
        lora = {"lora_rank": LORA_RANK, "lora_base": settings.compute_dtype}
        adapted = spec.model_copy(update={"options": spec.options | lora})
        found = search.estimate(_changed(settings, changes), Workload(adapted, settings.train))
        base = "" if settings.model.init_from else ", on trained weights in model.init_from"
        yield _Idea(f"LoRA{base}", changes, found)

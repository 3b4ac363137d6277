"""Finds the fastest mesh, rematerialisation and accumulation that fit one accelerator."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tpuflow.config.settings import MeshSettings, Settings
from tpuflow.models.runtime import OFFLOAD
from tpuflow.parallel.tuning import TUNING, UNTUNED
from tpuflow.planner import capacity
from tpuflow.planner.compiler import Answer, Compiler
from tpuflow.planner.memory import STATE, memory_by_kind, offloaded_bytes, value_bytes
from tpuflow.planner.speed import Speed, step_speed
from tpuflow.planner.workload import Choice, MeshShape, Workload

# Shares of a device's memory, by the analytic estimate. Between the two the compiler may yet
# squeeze a step in, by recomputing more than it was asked to.
COMFORTABLE, HOPELESS = 0.93, 1.5
DOUBTFUL = 1.15
PLAIN_BONUS = 1.03  # by which another mesh, microbatches or offloading must be faster
HOST_SHARE = 0.75  # of its memory, that offloaded activations may take
MAX_REFUSALS, LAST_RESORTS = 4, 3


class Candidate(NamedTuple):
    choice: Choice
    memory: dict[str, float]  # on each device, by the analytic estimate
    speed: Speed

    @property
    def bytes(self) -> float:
        return sum(self.memory.values())

    @property
    def state_bytes(self) -> float:
        return sum(self.memory[kind] for kind in STATE)


class Selection(NamedTuple):
    """The best candidate that fits, or else the one that comes nearest."""

    settings: Settings
    workload: Workload
    candidate: Candidate
    fits: bool
    answer: Answer | None = None

    @property
    def hours(self) -> float:
        return self.candidate.speed.seconds * self.settings.train.total_steps / 3600


def with_choice(settings: Settings, choice: Choice) -> Settings:
    mesh = MeshSettings(**choice.mesh._asdict())
    chosen = {"mesh": mesh, "remat": choice.remat, "accumulation": choice.accumulation}
    return settings.model_copy(update={"train": settings.train.model_copy(update=chosen)})


def estimate(settings: Settings, workload: Workload) -> Selection | None:
    """By the analytic estimate alone. Return nothing if no mesh takes the batch."""
    room = capacity.room(settings.hardware)
    if not (ranked := candidates(settings, workload)):
        return None
    best = next((c for c in ranked if c.bytes <= COMFORTABLE * room), None)
    best = best or min(ranked, key=lambda c: c.bytes)
    return Selection(settings, workload, best, fits=best.bytes <= room)


def is_comfortable(selection: Selection) -> bool:
    return selection.candidate.bytes <= COMFORTABLE * capacity.room(selection.settings.hardware)


def is_hopeless(selection: Selection) -> bool:
    candidate, room = selection.candidate, capacity.room(selection.settings.hardware)
    is_far = candidate.bytes > HOPELESS * room and not selection.workload.cost_model.is_rough
    return is_far or candidate.state_bytes > room


def may_yet_fit(selection: Selection) -> bool:
    """Whether only the analytic estimate says no, and by less than it may be wrong."""
    is_near = selection.candidate.bytes <= DOUBTFUL * capacity.room(selection.settings.hardware)
    is_doubtful = is_near or selection.workload.cost_model.is_rough
    return is_doubtful and not selection.answer and not is_hopeless(selection)


def confirm(estimated: Selection, compiler: Compiler) -> Selection:
    """Let the compiler decide. Refusals come in seconds, and successes in minutes: two at most."""
    settings, workload = estimated.settings, estimated.workload
    ranked, room = candidates(settings, workload), capacity.room(settings.hardware)
    tried: dict[Choice, Selection] = {}

    def attempt(candidate: Candidate) -> Selection | None:
        if not (answer := compiler.ask("train", with_choice(settings, candidate.choice), workload)):
            return None
        tried[candidate.choice] = Selection(settings, workload, candidate, answer.fits, answer)
        return tried[candidate.choice]

    def fastest(error: float) -> Candidate | None:
        """`error` scales what the analytic estimate does not know exactly."""
        return next(
            (
                c
                for c in ranked
                if c.choice not in tried
                and c.state_bytes + error * (c.bytes - c.state_bytes) <= COMFORTABLE * room
            ),
            None,
        )

    error, by_size = 1.0, sorted(ranked, key=lambda c: c.bytes)
    on_device = [c for c in by_size if c.choice.remat != OFFLOAD]
    # One does not offload, in case the compiler refuses that as such.
    leanest = by_size[:LAST_RESORTS] + on_device[:1]
    while True:
        candidate = fastest(error) if len(tried) < MAX_REFUSALS else None
        candidate = candidate or next((c for c in leanest if c.choice not in tried), None)
        if not candidate:
            return min(tried.values(), key=lambda f: (f.answer and f.answer.bytes) or math.inf)
        if not (found := attempt(candidate)):
            return Selection(settings, workload, candidate, fits=candidate.bytes <= room)
        if found.fits:
            break
        error = max(error, _error(found))
    faster = fastest(_error(found))
    is_worth_it = faster and PLAIN_BONUS * faster.speed.seconds < candidate.speed.seconds
    second = attempt(faster) if faster and is_worth_it else None
    return second if second and second.fits else found


def _error(found: Selection) -> float:
    assert found.answer
    state = found.candidate.state_bytes
    return max(0, found.answer.bytes - state) / (found.candidate.bytes - state)


def candidates(settings: Settings, workload: Workload) -> list[Candidate]:
    """Every combination that the settings leave open and that may be the best, fastest first."""
    slice_, train, size = settings.hardware, settings.train, value_bytes(settings)
    room, found = capacity.room(slice_), []
    policies = _policies(settings, workload)
    for mesh in _meshes(settings, workload):
        rows, rest = divmod(train.global_batch, mesh.data * mesh.fsdp)
        counts = [train.accumulation] if train.accumulation else _divisors(rows)
        for remat in policies if not rest else ():
            fitting = []
            for choice in (
                Choice(mesh, remat, microbatches)
                for microbatches in counts
                if rows % microbatches == 0
            ):
                fitting.append((choice, _memory(settings, workload, choice)))
                if sum(fitting[-1][1].values()) < room / 4 and not workload.cost_model.is_rough:
                    break  # more microbatches would only be slower
            found += fitting
    if any(memory["weights"] < room for _, memory in found):  # to spare the time of the rest
        least = min(sum(memory.values()) for _, memory in found)
        limit = max(least * HOPELESS, room * (4 if workload.cost_model.is_rough else HOPELESS))
        found = [pair for pair in found if sum(pair[1].values()) <= limit]

    def rank(candidate: Candidate) -> float:
        mesh, remat, microbatches = candidate.choice
        is_plain = (mesh.data, mesh.tensor) == (slice_.slices, 1)
        return candidate.speed.seconds / PLAIN_BONUS ** (
            is_plain + (microbatches == 1) + (remat != OFFLOAD)
        )

    timed = (
        Candidate(choice, memory, step_speed(workload, slice_, train.global_batch, size, choice))
        for choice, memory in found
    )
    return sorted(timed, key=lambda candidate: (rank(candidate), candidate.bytes))


def _policies(settings: Settings, workload: Workload) -> list[str]:
    if settings.train.remat != "auto":
        return [settings.train.remat]
    offloads = TUNING.get(settings.hardware.chip.name, UNTUNED).offloads
    return [policy for policy in workload.cost_model.kept if offloads or policy != OFFLOAD]


def _memory(settings: Settings, workload: Workload, choice: Choice) -> dict[str, float]:
    """Activations that the host has no room for count against the device."""
    step = workload, settings.train.global_batch, value_bytes(settings), choice
    memory, offloaded = memory_by_kind(*step), offloaded_bytes(*step)
    chip = settings.hardware.chip
    if settings.on_cpu or offloaded > HOST_SHARE * chip.host_gb * 1e9 / chip.devices:
        memory["activations"] += offloaded
    return memory


def _meshes(settings: Settings, workload: Workload) -> Iterator[MeshShape]:
    slice_ = settings.hardware
    if not settings.train.mesh.is_auto or settings.on_cpu:
        yield MeshShape(**settings.mesh_shape)
        return
    within = slice_.devices // slice_.slices
    reach = within if slice_.platform == "tpu" else slice_.devices_per_host
    for tensor in (ways for ways in workload.cost_model.tensor_ways if reach % ways == 0):
        for copies in _divisors(within // tensor):
            yield MeshShape(slice_.slices * copies, within // tensor // copies, tensor)


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})

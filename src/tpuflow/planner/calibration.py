"""How much longer than estimated a step takes: as finished runs measured it, or else cautiously."""

import functools
import statistics
from typing import NamedTuple

from tpuflow.config import hardware
from tpuflow.config.settings import Settings
from tpuflow.planner.memory import value_bytes
from tpuflow.planner.search import Selection
from tpuflow.planner.speed import step_speed
from tpuflow.planner.workload import Choice, MeshShape, Workload, with_length
from tpuflow.runs.plan import OVERHEAD_HOURS
from tpuflow.runs.timings import Timing

# Around what was measured: for the very same step, and for another slice, batch or layout.
SAME_MARGIN, OTHER_MARGIN = 1.1, 1.25


class Slowdown(NamedTuple):
    """Multiples of the analytic estimate of a step's time."""

    low: float
    likely: float
    high: float
    runs: tuple[str, ...] = ()  # that measured it


# The estimate is fitted to tuned MaxText. By the TPU compiler's cycle counts, an untuned step takes
# 1.7 to 1.9 times as long.
UNMEASURED = Slowdown(0.8, 1, 1.9)


def cautious_hours(hours: float, settings: Settings, slowdown: Slowdown = UNMEASURED) -> float:
    """What limits go by, for a job whose steps have an analytic estimate of `hours`."""
    return slowdown.high * hours + (0 if settings.on_cpu else OVERHEAD_HOURS)


def slowdown_of(selection: Selection) -> Slowdown:
    settings, workload = selection.settings, selection.workload
    slice_, length = settings.hardware, workload.spec.preprocessing.row.length
    step = slice_.name, settings.train.global_batch, length, selection.candidate.choice
    on_chip = [it for it in workload.timings if it.chip == slice_.chip.name]
    same = [it for it in on_chip if (it.accelerator, it.batch_size, it.length, _choice(it)) == step]
    if not (timings := same or on_chip):
        return UNMEASURED
    ratios = [it.step_seconds / _estimated(workload, it, value_bytes(settings)) for it in timings]
    margin, runs = SAME_MARGIN if same else OTHER_MARGIN, tuple(it.run_id for it in timings)
    return Slowdown(min(ratios) / margin, statistics.median(ratios), max(ratios) * margin, runs)


@functools.lru_cache(64)
def _estimated(workload: Workload, timing: Timing, size: int) -> float:
    if timing.length != workload.spec.preprocessing.row.length:
        workload = Workload(with_length(workload.spec, timing.length))
    slice_ = hardware.accelerator(timing.accelerator)
    return step_speed(workload, slice_, timing.batch_size, size, _choice(timing)).seconds


def _choice(timing: Timing) -> Choice:
    return Choice(MeshShape(*timing.mesh), timing.remat, timing.accumulation)

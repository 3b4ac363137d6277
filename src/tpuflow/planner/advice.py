"""What a user should hear of a plan, though the run may go ahead."""

from collections.abc import Iterator

from tpuflow.engine.interruption import SPOT_NOTICE_SECONDS
from tpuflow.planner import prices, slices
from tpuflow.planner.search import Selection
from tpuflow.planner.text import amount, gibibytes
from tpuflow.runs.plan import Estimate

IDLE_MFU, MOSTLY, TIGHT = 0.05, 0.5, 0.97
HOST_WRITE_BYTES_PER_SECOND, SAVE_OVERHEAD_SECONDS = 5e8, 3  # assumed, for a bucket


def advice(selection: Selection, figures: Estimate, filled: float) -> Iterator[str]:
    """`filled` is the share of a text's rows that is tokens."""
    settings, speed = selection.settings, selection.candidate.speed
    slice_, capacity = settings.hardware, settings.launch.capacity
    poor = "This is a poor fit for a TPU" if slice_.platform == "tpu" else "This is wasteful"
    if settings.on_cpu:
        return
    if speed.mfu < IDLE_MFU:
        yield (
            f"{poor}: there is little matrix work, for about {speed.mfu:.1%} of the chips' peak. "
            "A smaller accelerator or a CPU costs less, and a larger batch or model uses more."
        )
    elif speed.bound == "interconnect":
        yield "The chips mostly wait for each other. A larger batch or fewer chips would cost less."
    if speed.padding > MOSTLY:
        yield (
            f"{poor}: {speed.padding:.0%} of the matrix work is padding. Make widths and head "
            f"sizes multiples of {slice_.chip.speed.tile}, and give each device "
            "8 rows or more."
        )
    if filled < MOSTLY:
        yield f"{poor}: {1 - filled:.0%} of the rows' places are padding. Lower data.length."
    if figures.bytes_per_chip > TIGHT * figures.chip_bytes:
        yield "Memory is tight, so the compiler may be recomputing more, and the step be slower."
    if figures.ranges["hours"][1] > (limit := slices.deadline(settings)):
        key = "deadline_hours" if settings.deadline_hours else "launch.max_hours"
        how = "will probably" if figures.hours > limit else "may"
        yield f"It {how} take longer than {key}, {limit:g}."
    if capacity == "spot":
        yield from _on_preemption(selection, figures)
    if not prices.hourly(settings, capacity):
        yield f"No {capacity} price is known for {slice_.chip.name}, so the cost is that on demand."


def _on_preemption(selection: Selection, figures: Estimate) -> Iterator[str]:
    settings, workload = selection.settings, selection.workload
    # Frozen weights are stored once, and are no part of a checkpoint.
    size = workload.trained_bytes + workload.table_bytes
    saving = SAVE_OVERHEAD_SECONDS + size / figures.hosts / HOST_WRITE_BYTES_PER_SECOND
    step = figures.ranges["step_seconds"][1]
    if step + saving <= SPOT_NOTICE_SECONDS:
        return
    cause = "The state is too large" if saving > step else "The step is too long for the state"
    minutes = min(settings.checkpoint.every_minutes, settings.checkpoint.interval * step / 60)
    yield (
        f"{cause} to be saved within a Spot notice of {SPOT_NOTICE_SECONDS} s: by estimate, ending "
        f"the step takes up to {amount(step)} s, and saving {gibibytes(size)} takes "
        f"{amount(saving)} s. So the periodic checkpoint is what counts, and a preemption loses up "
        f"to {amount(minutes)} minutes. To lose less, lower checkpoint.every_minutes."
    )

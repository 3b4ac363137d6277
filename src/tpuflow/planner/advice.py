"""What a user should hear of a plan, though the run may go ahead."""

from collections.abc import Iterator

from tpuflow.planner import prices, slices
from tpuflow.planner.search import Selection
from tpuflow.runs.plan import Estimate

IDLE_MFU, MOSTLY, TIGHT = 0.05, 0.5, 0.97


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
    if figures.hours > slices.deadline(settings):
        key = "deadline_hours" if settings.deadline_hours else "launch.max_hours"
        yield f"It will probably take longer than {key}, {slices.deadline(settings):g}."
    if figures.cost_usd <= (settings.max_cost_usd or 0) < figures.ranges["cost_usd"][1]:
        yield "The cost may yet exceed max_cost_usd, which does not stop a run that has begun."
    if not prices.hourly(settings, capacity):
        yield f"No {capacity} price is known for {slice_.chip.name}, so the cost is that on demand."

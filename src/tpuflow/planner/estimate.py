"""Turns a finding into the figures that a user sees."""

from tpuflow.planner import capacity, prices
from tpuflow.planner.memory import STATE
from tpuflow.planner.search import Selection
from tpuflow.runs.plan import OVERHEAD_HOURS, Estimate

# The likely time is that of a well-tuned step, so there is more room above it than below.
LOW, HIGH = 0.8, 1.8
DATA_CENTRE = 1.6  # hosts, network and cooling draw power too: at the high end as well


def cost(selection: Selection) -> float:
    """Where the capacity has no known price, that on demand is the safe one."""
    settings = selection.settings
    rate = prices.hourly(settings, settings.launch.capacity) or prices.hourly(settings, "on-demand")
    return selection.hours * (rate or 0)


def estimate_of(selection: Selection) -> Estimate:
    settings, candidate, answer = selection.settings, selection.candidate, selection.answer
    slice_, speed, hours = settings.hardware, candidate.speed, selection.hours
    devices, total = slice_.chip.devices, (answer and answer.bytes) or candidate.bytes
    # The compiler gives only a total, so the rest is shared out as the analytic estimate has it.
    scale = max(0, total - candidate.state_bytes) / (candidate.bytes - candidate.state_bytes)
    spot = prices.hourly(settings, "spot")
    hourly = {
        "hours": 1,
        "cost_usd": cost(selection) / hours,
        "on_demand_usd": prices.hourly(settings, "on-demand") or 0,
        "energy_kwh": slice_.chips * slice_.chip.speed.watts / 1000,
    } | ({"spot_usd": spot} if spot else {})
    longest = HIGH * hours + (0 if settings.on_cpu else OVERHEAD_HOURS)
    ranges = {"step_seconds": (LOW * speed.seconds, HIGH * speed.seconds)}
    for name, rate in hourly.items():
        beside = DATA_CENTRE if name == "energy_kwh" else 1
        ranges[name] = LOW * hours * rate, longest * rate * beside
    return Estimate.model_validate(
        {
            "accelerator": slice_.name,
            "fits": selection.fits,
            "confirmed": bool(answer),
            "chips": slice_.chips,
            "hosts": slice_.hosts,
            "topology": slice_.topology,
            **candidate.choice._asdict(),
            "mesh": candidate.choice.mesh._asdict(),
            "bytes_per_chip": int(devices * total),
            "estimated_bytes_per_chip": int(devices * candidate.bytes),
            "chip_bytes": int(devices * capacity.room(slice_)),
            "memory": {
                kind: int(devices * size * (1 if kind in STATE else scale))
                for kind, size in candidate.memory.items()
            },
            "step_seconds": speed.seconds,
            "spot_usd": None,
            **{name: hours * rate for name, rate in hourly.items()},
            "mfu": speed.mfu,
            "bound": speed.bound,
            "ranges": ranges,
        }
    )

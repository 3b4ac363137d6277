"""Turns a finding into the figures that a user sees."""

from tpuflow.config.settings import Settings
from tpuflow.planner import capacity, prices
from tpuflow.planner.calibration import cautious_hours, slowdown_of
from tpuflow.planner.memory import STATE
from tpuflow.planner.search import Selection
from tpuflow.runs.plan import Estimate

DATA_CENTRE = 1.6  # hosts, network and cooling draw power too: at the high end alone


def hourly_usd(settings: Settings) -> float:
    """Where the capacity has no known price, that on demand is the safe one."""
    rate = prices.hourly(settings, settings.launch.capacity) or prices.hourly(settings, "on-demand")
    return rate or 0


def cautious(selection: Selection) -> tuple[float, float]:
    """The hours and the dollars that limits go by, which are the high ends of their ranges."""
    hours = cautious_hours(selection.hours, selection.settings, slowdown_of(selection))
    return hours, hours * hourly_usd(selection.settings)


def estimate_of(selection: Selection) -> Estimate:
    settings, candidate, answer = selection.settings, selection.candidate, selection.answer
    slice_, speed, slowdown = settings.hardware, candidate.speed, slowdown_of(selection)
    devices, total = slice_.chip.devices, (answer and answer.bytes) or candidate.bytes
    # The compiler gives only a total, so the rest is shared out as the analytic estimate has it.
    scale = max(0, total - candidate.state_bytes) / (candidate.bytes - candidate.state_bytes)
    spot = prices.hourly(settings, "spot")
    hourly = {
        "hours": 1,
        "cost_usd": hourly_usd(settings),
        "on_demand_usd": prices.hourly(settings, "on-demand") or 0,
        "energy_kwh": slice_.chips * slice_.chip.speed.watts / 1000,
    } | ({"spot_usd": spot} if spot else {})
    shortest, hours = slowdown.low * selection.hours, slowdown.likely * selection.hours
    longest = cautious_hours(selection.hours, settings, slowdown)
    ranges = {"step_seconds": (slowdown.low * speed.seconds, slowdown.high * speed.seconds)}
    for name, rate in hourly.items():
        beside = DATA_CENTRE if name == "energy_kwh" else 1
        ranges[name] = shortest * rate, longest * rate * beside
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
            "step_seconds": slowdown.likely * speed.seconds,
            "spot_usd": None,
            **{name: hours * rate for name, rate in hourly.items()},
            "mfu": speed.mfu / slowdown.likely,
            "bound": speed.bound,
            "ranges": ranges,
            "measured_runs": slowdown.runs,
        }
    )

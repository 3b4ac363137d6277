"""A plan in words and tables: for a terminal, for the pipeline's UI and for the report."""

import html
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from tabulate import tabulate

from tpuflow.runs.plan import OVERHEAD_HOURS, Alternative, Estimate, Plan, PredictPlan, Program


class Section(NamedTuple):
    title: str
    table: Sequence[Sequence[str]] = ()  # whose first row heads the columns
    notes: Sequence[str] = ()


class _Wording(NamedTuple):
    verdict: str  # for a run that may start
    remedies: list[str]  # for one that may not
    sections: list[Section]


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 / 10 else f"{size / 2**20:,.1f} MiB"


def amount(number: float) -> str:
    if number >= 100:
        return f"{number:,.0f}"
    return f"{number:.3g}" if number >= 1 else f"{Decimal(f'{number:.2g}'):f}"


def mesh_text(shape: Mapping[str, int]) -> str:
    return " x ".join(f"{axis} {size}" for axis, size in shape.items())


def headline(plan: Plan | PredictPlan) -> str:
    return plan.refusal or _wording(plan).verdict


def refusal(plan: Plan | PredictPlan) -> str:
    """The one message of a run that may not start."""
    return "\n".join([plan.refusal, *_wording(plan).remedies])


def sections(plan: Plan | PredictPlan) -> list[Section]:
    return _wording(plan).sections


def as_text(plan: Plan | PredictPlan) -> str:
    return "\n\n".join(
        "\n".join([title, *filter(None, [_table(table, "simple")]), *notes])
        for title, table, notes in sections(plan)
    )


def as_markdown(plan: Plan | PredictPlan) -> str:
    blocks = ["# Plan", *(refusal(plan) if plan.refusal else headline(plan)).splitlines()]
    for title, table, notes in sections(plan):
        blocks += [f"## {title}", _table(table, "github"), *notes]
    return html.escape("\n\n".join(filter(None, blocks)), quote=False) + "\n"


def _wording(plan: Plan | PredictPlan) -> _Wording:
    figures = f"{_range(plan, 'hours')} hours, ${_range(plan, 'cost_usd')}."
    if isinstance(plan, PredictPlan):
        verdict = (
            f"It fits {plan.accelerator}, with the mesh {mesh_text(plan.mesh)}. Estimated for "
            f"{plan.rows:,} rows: {figures}"
        )
        return _Wording(verdict, [], _of_predicting(plan))
    fits = "fits" if plan.confirmed or plan.bytes_per_chip <= plan.chip_bytes else "may not fit"
    verdict = (
        f"It {fits} {plan.accelerator}, in {gibibytes(plan.bytes_per_chip)} of each chip's "
        f"{gibibytes(plan.chip_bytes)}, with {_how(plan)}. Estimated: {figures}"
    )
    lines = [f"  {a.description}: {_changes(a)} ({_trust(a)})" for a in plan.alternatives]
    if not plan.fits and not plan.programs:
        lines.insert(0, "These would fit:" if lines else "Choose a smaller model, or shorter rows.")
    return _Wording(verdict, lines, _of_training(plan))


def _of_training(plan: Plan) -> list[Section]:
    memory = [("", "of a chip")]
    memory += [(kind, gibibytes(size)) for kind, size in plan.memory.items()]
    memory.append(("train, in all", _used(plan)))
    for p in plan.programs:
        name = p.name if p.accelerator == plan.accelerator else f"{p.name}, on {p.accelerator}"
        memory.append((name, _used(p)))
    place = f"{plan.chips} chips on {plan.hosts} host{'s' * (plan.hosts > 1)}"
    found = [
        Section(
            f"Memory on {plan.accelerator} ({place})", memory, [f"With {_how(plan)}.", plan.method]
        )
    ]
    if plan.fits:
        found.append(_estimates(plan))
    if plan.advice:
        found.append(Section("Advice", notes=plan.advice))
    if plan.comparison:
        rows = [("", "of a chip", "s a step", "hours", "$ on demand", "$ spot", "kWh", "bound by")]
        note = "The cheapest size of each chip that meets any deadline_hours, as estimated."
        if measured := [o.accelerator for o in plan.comparison if o.measured_runs]:
            note += (
                f" Calibrated by finished runs: {', '.join(measured)}. The rest are as if tuned."
            )
        found.append(
            Section("The same job elsewhere", [*rows, *map(_row, plan.comparison)], [note])
        )
    return found


def _estimates(plan: Plan) -> Section:
    names = {"step_seconds": "seconds a step", "hours": "hours", "on_demand_usd": "$ on demand"}
    names |= {"spot_usd": "$ spot", "energy_kwh": "kWh"}
    note = f"Bound by the {plan.bound}, at about {plan.mfu:.0%} MFU."
    caveat = f"The high ends add {60 * OVERHEAD_HOURS:.0f} minutes to start, compile and save."
    if plan.accelerator.startswith("cpu"):
        caveat = "A CPU's speed is only a guess, and starting is not counted."
    notes = f"{note} List prices are of {plan.prices_dated}.", plan.basis, caveat
    return Section("Estimates", _figures(plan, names), list(filter(None, notes)))


def _of_predicting(plan: PredictPlan) -> list[Section]:
    kinds = plan.memory | {"while loading": plan.loading_bytes}
    memory = [(kind.replace("kv_", "KV "), gibibytes(size)) for kind, size in kinds.items()]
    memory.append(("at most", _used(plan)))
    how, notes = (
        f"With the mesh {mesh_text(plan.mesh)}",
        ["No prediction has been timed on a chip."],
    )
    if plan.new_tokens:
        how += f", decoding about {plan.batch_size:,} rows at once"
        notes.append(f"If every answer reaches its limit, that is {plan.new_tokens:,} tokens.")
    figures = _figures(plan, {"hours": "hours", "cost_usd": "$"})
    return [
        Section(
            f"Memory on {plan.accelerator}, as estimated", [("", "of a chip"), *memory], [f"{how}."]
        ),
        Section(f"Estimates for {plan.rows:,} rows", figures, notes),
    ][: 1 + plan.fits]


def _figures(plan: Plan | PredictPlan, titles: Mapping[str, str]) -> list[tuple[str, str, str]]:
    known = (key for key in titles if key in plan.ranges)
    rows = ((titles[key], amount(getattr(plan, key)), _range(plan, key)) for key in known)
    return [("", "likely", "range"), *rows]


def _range(plan: Plan | PredictPlan, key: str) -> str:
    return " to ".join(map(amount, plan.ranges[key]))


def _used(need: Plan | PredictPlan | Program) -> str:
    return f"{gibibytes(need.bytes_per_chip)} of {gibibytes(need.chip_bytes)}"


def _row(o: Estimate) -> tuple[str, ...]:
    figures = o.step_seconds, o.hours, o.on_demand_usd, o.spot_usd, o.energy_kwh
    shown = ("" if figure is None else amount(figure) for figure in figures)
    return o.accelerator, f"{o.bytes_per_chip / o.chip_bytes:.0%}", *shown, o.bound


def _how(o: Estimate) -> str:
    return f"the mesh {mesh_text(o.mesh)}, remat {o.remat} and accumulation {o.accumulation}"


def _changes(alternative: Alternative) -> str:
    return " ".join(f"--set {key}={value}" for key, value in alternative.changes.items())


def _trust(a: Alternative) -> str:
    checked = "confirmed" if a.confirmed else "unconfirmed"
    price = f"about {amount(a.hours)} hours and ${amount(a.cost_usd)}"
    return f"{gibibytes(a.bytes_per_chip)}, {checked}; {price}"


def _table(rows: Sequence[Sequence[str]], style: str) -> str:
    return tabulate(rows, "firstrow", style, disable_numparse=True) if rows else ""

"""Renders a run's report: one HTML file with no script and nothing to fetch."""

import importlib.resources
import statistics
from collections.abc import Sequence
from typing import Any

import jinja2
import yaml

from tpuflow.components.report import charts
from tpuflow.models.contracts import Measures
from tpuflow.planner.text import sections
from tpuflow.runs.artifacts import Exported, Prepared, Run
from tpuflow.runs.statistics import Shift
from tpuflow.runs.summary import Summary


def render(
    run: Run,
    summary: Summary,
    prepared: Prepared,
    log: list[dict[str, Any]],
    validation: list[dict[str, Any]],
    measures: Measures,
    exported: Exported | None,
    shifts: Sequence[Shift] = (),
    shares: Sequence[tuple[str, float]] = (),
    examples: Sequence[dict[str, Any]] = (),
) -> str:
    source = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    speed = "tokens_per_second" if log and "tokens_per_second" in log[0] else "throughput"
    unit = "Rows" if speed == "throughput" else "Tokens"
    titles = {"loss": "Training loss", speed: f"{unit} a second"}
    curves = [
        charts.line_chart(f"{title}, by step", {"": [(line["step"], line[key]) for line in log]})
        for key, title in titles.items()
        if log
    ]
    curves[1:1] = _validation_charts(validation, summary.metric)
    chosen = run.settings.model_dump(mode="json")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    return template.render(
        settings=run.settings,
        plan=sections(made) if (made := run.plan or run.predict_plan) else (),
        settings_text=yaml.safe_dump(chosen, sort_keys=False, allow_unicode=True),
        summary=summary,
        prepared=prepared,
        card=prepared.card,
        exported=exported,
        confusion=measures.confusion,
        curves=curves + _score_charts(measures),
        shifts=shifts,
        shares=shares,
        examples=examples,
        efficiency=_efficiency(log),
        width=charts.WIDTH,
        height=charts.HEIGHT,
    )


def _validation_charts(log: list[dict[str, Any]], judged: str) -> list[charts.Chart]:
    """In a mixture, each source has a line of its own."""
    found = []
    for metric in dict.fromkeys(("loss", judged)):
        keys = dict.fromkeys(key for line in log for key in line if key.partition("/")[0] == metric)
        lines = {
            key.partition("/")[2] or "all" * (len(keys) > 1): [
                (it["step"], it[key]) for it in log if key in it
            ]
            for key in keys
        }
        found += [charts.line_chart(f"Validation {metric}, by step", lines)] if lines else []
    return found


def _score_charts(measures: Measures) -> list[charts.Chart]:
    each = measures.curves.items()
    drawn = {
        "ROC curve: recall, by false positive rate": {
            name: zip(it.false_positive_rate, it.recall, strict=True) for name, it in each
        },
        "Precision, by recall": {
            name: zip(it.recall, it.precision, strict=True) for name, it in each
        },
    }
    found = [charts.share_chart(title, lines) for title, lines in drawn.items() if lines]
    if measures.reliability:
        lines = {"the model": measures.reliability, "ideal": ((0, 0), (1, 1))}
        found.append(charts.share_chart("Calibration: how often it is so, by probability", lines))
    return found


def _efficiency(log: list[dict[str, Any]]) -> dict[str, str]:
    shown: dict[str, tuple[str, Any, str]] = {
        "tokens_per_second": ("tokens a second (median)", statistics.median, "{:,.0f}"),
        "mfu": ("MFU (median)", statistics.median, "{:.1%}"),
        "input_wait_seconds": ("input wait", sum, "{:,.1f} s"),
        "checkpoint_stall_seconds": ("checkpoint stall", sum, "{:,.1f} s"),
        "validation_seconds": ("validation", sum, "{:,.1f} s"),
        "goodput": ("goodput", lambda values: values[-1], "{:.1%}"),
    }
    return {
        title: form.format(reduce(values))
        for key, (title, reduce, form) in shown.items()
        if (values := [line[key] for line in log if key in line])
    }

"""Renders a run's report: one HTML file with no script and nothing to fetch."""

import importlib.resources
from typing import Any

import jinja2
import yaml

from tpuflow.components.handoffs import Exported, Prepared
from tpuflow.components.report import charts
from tpuflow.components.report.summary import Summary
from tpuflow.core.settings import Settings
from tpuflow.models.contracts import Confusion

CURVES = {"loss": "Training loss, by step", "throughput": "Rows a second, by step"}


def render(
    settings: Settings,
    summary: Summary,
    prepared: Prepared,
    log: list[dict[str, Any]],
    confusion: Confusion | None,
    exported: Exported | None,
) -> str:
    source = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    steps = [line["step"] for line in log]
    curves = [
        charts.line_chart(title, steps, [line[key] for line in log])
        for key, title in CURVES.items()
        if log
    ]
    chosen = settings.model_dump(mode="json")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    return template.render(
        settings=settings,
        settings_text=yaml.safe_dump(chosen, sort_keys=False, allow_unicode=True),
        summary=summary,
        prepared=prepared,
        exported=exported,
        confusion=confusion,
        curves=curves,
        width=charts.WIDTH,
        height=charts.HEIGHT,
    )

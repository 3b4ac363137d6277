"""Shows the runs that a storage holds."""

import time
from collections.abc import Sequence
from typing import Any

import typer

from tpuflow.backends.display import describe
from tpuflow.cli import options
from tpuflow.config.settings import Settings
from tpuflow.core.errors import InputError
from tpuflow.runs.log_book import log_of
from tpuflow.runs.stored_runs import StoredRun, comparison, stored_run, stored_runs

POLL_SECONDS = 2


def show_list(settings: Settings, limit: int, as_json: bool) -> None:
    runs = stored_runs(settings)[:limit]
    rows = [
        (it.run.run_id, it.state, it.started, it.run.pipeline, str(it.run.date or ""), _gist(it))
        for it in runs
    ]
    options.show_table({"runs": [it.fields() for it in runs]}, rows, as_json)


def show_one(settings: Settings, run_id: str, wait: bool, as_json: bool) -> None:
    while (found := stored_run(settings, run_id)).state == "running" and wait:
        time.sleep(POLL_SECONDS)
    text = f"state        {found.state}"
    if found.summary:
        text += describe(found.summary) + "".join(
            f"\nwarning      {it}" for it in found.summary.warnings
        )
    text += f"\nerror        {found.error}" if found.error else ""
    if found.state in ("failed", "cancelled"):
        text += f"\nto go on     Run again with --run-id {run_id}"
    options.show(found.fields(), text, as_json)
    if wait and found.state != "succeeded":
        raise typer.Exit(1)


def log(settings: Settings, run_id: str) -> str:
    run = stored_run(settings, run_id).run
    if not (text := log_of(run)):
        where = (
            f"Add --target {it}." if (it := run.occasion.platform) else "`tpuflow run` keeps one."
        )
        raise InputError(f"The run {run_id} has no log in storage. {where}")
    return text


def show_comparison(settings: Settings, run_ids: Sequence[str], as_json: bool) -> None:
    if len(run_ids) < 2:
        raise InputError("ID: name two or more runs. `tpuflow runs list` shows the ids.")
    runs = [stored_run(settings, run_id) for run_id in run_ids]
    compared = comparison(runs)
    rows = [[key, *map(_cell, row)] for part in compared.values() for key, row in part.items()]
    options.show_table(
        {"runs": [it.fields() for it in runs], **compared}, [["", *run_ids], *rows], as_json
    )


def _gist(found: StoredRun) -> str:
    if not found.summary:
        return " ".join(found.error.split())[:80]
    said = [f"{name} {value:.4f}" for name, value in list(found.summary.metrics.items())[:1]]
    return ", ".join(
        said + ["promoted"] * found.summary.promoted + ["candidate"] * found.summary.candidate
    )


def _cell(value: Any) -> str:
    text = "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 40 else f"...{text[-37:]}"

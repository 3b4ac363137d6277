"""Shows a local run: a bar on a terminal, occasional lines in a log, and a closing summary."""

import textwrap
import time
from typing import Any, Self

from rich import progress
from rich.console import Console
from tabulate import tabulate

from tpuflow.core.progress import printable
from tpuflow.runs.summary import Summary

LOG_SECONDS = 10


class Display:
    def __init__(self, title: str) -> None:
        self._title = title
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(20),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task: progress.TaskID | None = None
        self._printed = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def show(self, event: dict[str, Any]) -> None:
        if self._task is None:
            self._print(self._title, "bold")
            self._bar.start()
            self._task = self._bar.add_task("", total=None)
        if event["kind"] == "step":
            self._print(event["text"], "cyan")
            self._bar.remove_task(self._task)
            self._task = self._bar.add_task("", total=None)
        elif event["kind"] != "progress":
            self._print(f"  {event['text']}")
        elif self._console.is_terminal:
            done, total = event.get("done"), event.get("total")
            self._bar.update(self._task, description=event["text"], completed=done, total=total)
        elif time.monotonic() - self._printed >= LOG_SECONDS:
            self._print(f"  {event['text']}")

    def _print(self, text: str, style: str = "") -> None:
        self._printed = time.monotonic()
        self._console.print(printable(text), style=style, soft_wrap=True)


def describe(summary: Summary) -> str:
    verdict = f"{'yes' if summary.promoted else 'no'}: {summary.reason}"
    rows = ", ".join(f"{count:,} {split}" for split, count in summary.rows.items())
    if set(summary.rows) == {"predict", "rejected"} and summary.rows["rejected"]:
        rows = "{predict:,}, of which {rejected:,} could not be read".format(**summary.rows)
    lines = {
        "run id": summary.run_id,
        "date": summary.date,
        "rows": rows,
        "drift": ", ".join(f"{name} {value:.2f}" for name, value in summary.drift.items()),
        "reused": ", ".join(name for name, how in summary.steps.items() if how == "reused"),
        "test": ", ".join(f"{name} {value:.4f}" for name, value in summary.metrics.items()),
        "baseline": ", ".join(f"{name} {value:.4f}" for name, value in summary.baseline.items()),
        "threshold": f"{summary.threshold:.4g}" if summary.threshold else "",
        "epochs": f"{summary.epochs:,.1f}" if summary.epochs else "",
        "promoted": verdict if summary.reason else "",
        "model": summary.model,
        "predictions": summary.predictions if summary.rows.get("predict") != 0 else "",
        "report": summary.report,
        "output": summary.output,
    }
    listed = "".join(f"\n{name:<12} {text}" for name, text in lines.items() if text)
    return printable(_trials(summary) + listed)


def _trials(summary: Summary) -> str:
    rows = [
        {"trial": f"{trial.number}{' (best)' * (trial.number == summary.best_trial)}"}
        | trial.settings
        | {"best step": f"{trial.step:,}" if trial.step else ""}
        | {name: f"{value:.4f}" for name, value in trial.validation.items()}
        | {"": textwrap.shorten(trial.error, 70)}
        for trial in sorted(summary.trials, key=lambda trial: bool(trial.error))
    ]
    return f"\n{tabulate(rows, 'keys', 'plain', disable_numparse=True)}\n" if rows else ""

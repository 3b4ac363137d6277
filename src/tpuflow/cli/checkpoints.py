"""`tpuflow checkpoints`. It reads storage, and needs no accelerator."""

from typing import Annotated, Any

import typer

from tpuflow.checkpoints import catalogue
from tpuflow.cli import options
from tpuflow.config.settings import Settings
from tpuflow.core import storage
from tpuflow.core.errors import InputError, suggest
from tpuflow.core.layout import Layout
from tpuflow.preflight.checks import check_name
from tpuflow.runs.artifacts import Run

app = typer.Typer(help="List, verify and export a run's checkpoints.", no_args_is_help=True)
Id = Annotated[str, typer.Argument(metavar="RUN_ID", help="The run.")]


@app.command("list")
def list_command(
    config: options.Config,
    run_id: Id,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """List a run's checkpoints, from their manifests."""
    settings = options.opened(config, assignments)
    _show(_entries(stored_run(settings, run_id), verify=False), as_json)


@app.command("verify")
def verify_command(
    config: options.Config,
    run_id: Id,
    step: Annotated[int | None, typer.Option(help="Only this checkpoint.")] = None,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Read every value and check it. Exits with 1 if a checkpoint is damaged."""
    settings = options.opened(config, assignments)
    entries = _entries(stored_run(settings, run_id), verify=True, only=step)
    _show(entries, as_json)
    if any(entry["damage"] for entry in entries):
        raise typer.Exit(1)


def stored_run(settings: Settings, run_id: str) -> Run:
    check_name("run id", run_id)
    layout = Layout(settings.storage)
    if not (run := Run.find(layout.run(run_id, "run.json"))):
        known = storage.children(storage.join(settings.storage, "runs"))[-20:]
        raise InputError(f"{settings.storage} has no run {run_id!r}. {suggest(run_id, known)}")
    moved = run.settings.model_copy(update={"storage": settings.storage})
    return run.model_copy(update={"settings": moved})


def surveyed_steps(run: Run, only: int | None) -> dict[int, catalogue.Checkpoint | str]:
    if not (surveyed := catalogue.survey(run)):
        raise InputError(f"The run {run.run_id} has saved no checkpoint.")
    if only is not None and only not in surveyed:
        steps = ", ".join(map(str, surveyed))
        raise InputError(f"--step: the run {run.run_id} has checkpoints of the steps {steps}.")
    return surveyed if only is None else {only: surveyed[only]}


def _entries(run: Run, verify: bool, only: int | None = None) -> list[dict[str, Any]]:
    best, entries = catalogue.best_of(catalogue.checkpoints(run), run.settings), []
    of_bases = dict[str, str]()
    for step, found in (surveyed_steps(run, only) if verify else catalogue.survey(run)).items():
        entry = {"step": step, "uri": catalogue.checkpoint_uri(run, step), "best": found == best}
        if isinstance(found, str):
            entries.append(entry | {"bytes": None, "validation": None, "damage": found})
            continue
        size = sum(int(description.split()[0]) for description in found.files.values())
        damage = catalogue.damage_of(run, found) if verify else ""
        if verify and (base := found.base):
            if base.name not in of_bases:
                of_bases[base.name] = catalogue.base_damage(run, base)
            damage = damage or of_bases[base.name]
        entries.append(entry | {"bytes": size, "validation": found.validation, "damage": damage})
    return entries


def _show(entries: list[dict[str, Any]], as_json: bool) -> None:
    rows = [
        (
            f"step {entry['step']}",
            f"{entry['bytes'] / 1e6:,.1f} MB" if entry["bytes"] else "",
            ", ".join(f"{name} {value:.4f}" for name, value in (entry["validation"] or {}).items()),
            entry["damage"] or ("best" if entry["best"] else ""),
        )
        for entry in entries
    ]
    options.show_table({"checkpoints": entries}, rows, as_json)

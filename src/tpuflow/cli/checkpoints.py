"""`tpuflow checkpoints` and `tpuflow export`. They read storage, and need no accelerator."""

import enum
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from tpuflow.checkpoints import catalogue
from tpuflow.cli import options
from tpuflow.config import locations
from tpuflow.config.settings import Settings
from tpuflow.core import ownership, storage
from tpuflow.core.errors import InputError, TpuflowError, suggest
from tpuflow.core.layout import Layout
from tpuflow.core.ownership import Owned
from tpuflow.preflight.checks import check_name
from tpuflow.runs import registry
from tpuflow.runs.artifacts import Run


class Format(enum.StrEnum):
    auto = "auto"
    hf = "hf"
    peft = "peft"
    tpuflow = "tpuflow"


class Dtype(enum.StrEnum):
    auto = "auto"
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


app = typer.Typer(help="List, verify and export a run's checkpoints.", no_args_is_help=True)
Id = Annotated[str, typer.Argument(metavar="RUN_ID", help="The run.")]
Out = Annotated[str, typer.Argument(metavar="OUT", help="A new folder, which may be in a bucket.")]
AsFormat = Annotated[Format, typer.Option("--format", help="auto is hf for a decoder.")]
AsDtype = Annotated[
    Dtype,
    typer.Option(help="For hf and peft. auto is that of model.init_from, and for peft float32."),
]


@app.command("list")
def list_command(
    config: options.Config,
    run_id: Id,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """List a run's checkpoints, from their manifests."""
    settings = options.opened(config, assignments)
    _show(_entries(_run(settings, run_id), verify=False), as_json)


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
    entries = _entries(_run(settings, run_id), verify=True, only=step)
    _show(entries, as_json)
    if any(entry["damage"] for entry in entries):
        raise typer.Exit(1)


@app.command("export")
def export_checkpoint_command(
    config: options.Config,
    run_id: Id,
    out: Out,
    step: Annotated[int | None, typer.Option(help="The default is the best.")] = None,
    as_format: AsFormat = Format.auto,
    dtype: AsDtype = Dtype.auto,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Export a checkpoint's weights, with LoRA merged in the format hf."""
    settings = options.opened(config, assignments, out)
    run = _run(settings, run_id)
    surveyed = _surveyed(run, step)
    best = catalogue.best_of(catalogue.checkpoints(run), run.settings) if not step else None
    found = best or surveyed[max(surveyed)]
    if isinstance(found, str):
        raise TpuflowError(found)
    tokenizer = run.layout.tokenizer(found.spec.preprocessing.row.tokenizer)
    from tpuflow.checkpoints.export import manifest_of
    from tpuflow.data.history import seen_in

    manifest, model = manifest_of(run, found), found.model(run)
    made = _export(
        model, tokenizer, out, as_format, dtype, manifest, lambda: seen_in(run, manifest)
    )
    options.show(made, f"Exported step {found.step:,} of {run_id} to {made['uri']}", as_json)


def export_command(
    config: options.Config,
    out: Out,
    model: Annotated[str, typer.Option(help="champion, a version or a folder.")] = "champion",
    as_format: AsFormat = Format.auto,
    dtype: AsDtype = Dtype.auto,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Export a stored model, with LoRA merged in the format hf."""
    settings = options.opened(config, assignments, out, model)
    uri = locations.absolute(registry.Registry.of(settings).locate(model, "--model"), Path.cwd())
    found, tokenizer = registry.open_model(uri), storage.join(uri, registry.TOKENIZER_FOLDER)
    manifest = registry.ModelManifest.read(storage.join(uri, registry.MODEL_FILE))
    from tpuflow.data.history import seen_by

    made = _export(found, tokenizer, out, as_format, dtype, manifest, lambda: seen_by(uri))
    options.show(made, f"Exported {uri} to {made['uri']}", as_json)


def _run(settings: Settings, run_id: str) -> Run:
    check_name("run id", run_id)
    layout = Layout(settings.storage)
    if not (run := Run.find(layout.run(run_id, "run.json"))):
        known = storage.children(storage.join(settings.storage, "runs"))[-20:]
        raise InputError(f"{settings.storage} has no run {run_id!r}. {suggest(run_id, known)}")
    moved = run.settings.model_copy(update={"storage": settings.storage})
    return run.model_copy(update={"settings": moved})


def _surveyed(run: Run, only: int | None) -> dict[int, catalogue.Checkpoint | str]:
    if not (surveyed := catalogue.survey(run)):
        raise InputError(f"The run {run.run_id} has saved no checkpoint.")
    if only is not None and only not in surveyed:
        steps = ", ".join(map(str, surveyed))
        raise InputError(f"--step: the run {run.run_id} has checkpoints of the steps {steps}.")
    return surveyed if only is None else {only: surveyed[only]}


def _entries(run: Run, verify: bool, only: int | None = None) -> list[dict[str, Any]]:
    best, entries = catalogue.best_of(catalogue.checkpoints(run), run.settings), []
    of_bases = dict[str, str]()
    for step, found in (_surveyed(run, only) if verify else catalogue.survey(run)).items():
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


def _export(
    model: registry.Model,
    tokenizer: str,
    out: str,
    as_format: Format,
    dtype: Dtype,
    manifest: registry.ModelManifest,
    seen: Callable[[], Any],
) -> dict[str, Any]:
    from tpuflow.checkpoints.export import write_model
    from tpuflow.checkpoints.hub_export import write_hub_model
    from tpuflow.checkpoints.peft_export import write_adapter
    from tpuflow.checkpoints.pretrained.finding import published_dtype

    storage.check_scheme("OUT", uri := locations.absolute(out, Path.cwd()))
    if not uri or storage.is_file(uri) or storage.children(uri):
        raise InputError(f"OUT: {out!r} is not a new or empty folder. Name one.")
    if as_format is Format.auto:
        as_format = Format.hf if model.spec.name == "decoder" else Format.tpuflow
    if as_format is Format.tpuflow and dtype not in (Dtype.auto, Dtype.float32):
        raise InputError("--dtype: the format tpuflow keeps the weights as they are. Remove it.")
    try:
        if as_format is Format.hf:
            stored_dtype = (
                published_dtype(model.uri, manifest) if dtype is Dtype.auto else dtype.value
            )
            write_hub_model(
                model, tokenizer, uri, stored_dtype if stored_dtype in list(Dtype) else "float32"
            )
        elif as_format is Format.peft:
            stored_dtype = "float32" if dtype is Dtype.auto else dtype.value
            write_adapter(model, tokenizer, uri, stored_dtype, manifest.lineage)
        else:
            write_model(model, tokenizer, uri, manifest, seen())
    except BaseException:
        Owned(ownership.EXPORT, uri, is_proven=True).remove()  # it was empty
        raise
    return {"uri": uri, "format": as_format.value, "run_id": manifest.run_id, "step": manifest.step}

"""`tpuflow export` and `tpuflow checkpoints export`. They read storage, and need no accelerator."""

import enum
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from tpuflow.checkpoints import catalogue
from tpuflow.cli import checkpoints, options
from tpuflow.config import locations
from tpuflow.config.settings import Settings
from tpuflow.core import ownership, storage
from tpuflow.core.errors import InputError, TpuflowError
from tpuflow.core.ownership import Owned
from tpuflow.runs import registry


class Format(enum.StrEnum):
    auto = "auto"
    hf = "hf"
    peft = "peft"
    savedmodel = "savedmodel"
    tpuflow = "tpuflow"


class Dtype(enum.StrEnum):
    auto = "auto"
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


Out = Annotated[str, typer.Argument(metavar="OUT", help="A new folder, which may be in a bucket.")]
AsFormat = Annotated[Format, typer.Option("--format", help="auto is hf for a decoder.")]
AsDtype = Annotated[
    Dtype,
    typer.Option(help="For hf and peft. auto is that of model.init_from, and for peft float32."),
]


class Exportable(NamedTuple):
    """A stored model or a checkpoint, with what a format may need beside its weights."""

    settings: Settings
    model: registry.Model
    manifest: registry.ModelManifest
    tokenizer: str  # its folder
    seen: Callable[[], Any]  # the rows that it was trained on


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
    manifest = registry.ModelManifest.of(uri)
    from tpuflow.data.history import seen_by

    source = Exportable(settings, found, manifest, tokenizer, lambda: seen_by(uri))
    _show(_export(source, out, as_format, dtype), uri, as_json)


def export_checkpoint_command(
    config: options.Config,
    run_id: checkpoints.Id,
    out: Out,
    step: Annotated[int | None, typer.Option(help="The default is the best.")] = None,
    as_format: AsFormat = Format.auto,
    dtype: AsDtype = Dtype.auto,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Export a checkpoint's weights, with LoRA merged in the format hf."""
    settings = options.opened(config, assignments, out)
    run = checkpoints.stored_run(settings, run_id)
    surveyed = checkpoints.surveyed_steps(run, step)
    best = catalogue.best_of(catalogue.checkpoints(run), run.settings) if not step else None
    found = best or surveyed[max(surveyed)]
    if isinstance(found, str):
        raise TpuflowError(found)
    tokenizer = run.layout.tokenizer(found.spec.preprocessing.row.tokenizer)
    from tpuflow.checkpoints.export import manifest_of
    from tpuflow.data.history import seen_in

    manifest, model = manifest_of(run, found), found.model(run)
    source = Exportable(settings, model, manifest, tokenizer, lambda: seen_in(run, manifest))
    _show(_export(source, out, as_format, dtype), f"step {found.step:,} of {run_id}", as_json)


def _export(source: Exportable, out: str, as_format: Format, dtype: Dtype) -> dict[str, Any]:
    storage.check_scheme("OUT", uri := locations.absolute(out, Path.cwd()))
    if not uri or storage.is_file(uri) or storage.children(uri):
        raise InputError(f"OUT: {out!r} is not a new or empty folder. Name one.")
    if as_format is Format.auto:
        as_format = Format.hf if source.model.spec.name == "decoder" else Format.tpuflow
    writer = FORMATS[as_format]
    if not writer.casts and dtype not in (Dtype.auto, Dtype.float32):
        raise InputError(
            f"--dtype: the format {as_format} keeps the weights as they are. Remove it."
        )
    try:
        more = writer.write(source, uri, dtype)
    except BaseException:
        Owned(ownership.EXPORT, uri, is_proven=True).remove()  # it was empty
        raise
    origin = {"run_id": source.manifest.run_id, "step": source.manifest.step}
    return {"uri": uri, "format": as_format.value} | origin | (more or {})


def _show(made: dict[str, Any], what: str, as_json: bool) -> None:
    renamed = {name: column for name, column in made.get("inputs", {}).items() if name != column}
    lines = [f"The column {column!r} is its input {name}" for name, column in renamed.items()]
    options.show(
        made,
        "\n".join([f"Exported {what} to {made['uri']}, in the format {made['format']}", *lines]),
        as_json,
    )


# Each writer imports its own module, since the other commands must start without JAX.


def _hf(source: Exportable, uri: str, dtype: Dtype) -> None:
    from tpuflow.checkpoints.hub_export import write_hub_model
    from tpuflow.checkpoints.pretrained.finding import published_dtype

    name = (
        published_dtype(source.model.uri, source.manifest) if dtype is Dtype.auto else dtype.value
    )
    write_hub_model(source.model, source.tokenizer, uri, name if name in list(Dtype) else "float32")


def _peft(source: Exportable, uri: str, dtype: Dtype) -> None:
    from tpuflow.checkpoints.peft_export import write_adapter

    name = "float32" if dtype is Dtype.auto else dtype.value
    write_adapter(source.model, source.tokenizer, uri, name, source.manifest.lineage)


def _savedmodel(source: Exportable, uri: str, _: Dtype) -> dict[str, Any]:
    from tpuflow.checkpoints.savedmodel import write_saved_model

    return {"inputs": write_saved_model(source.model, source.settings, uri)}


def _tpuflow(source: Exportable, uri: str, _: Dtype) -> None:
    from tpuflow.checkpoints.export import write_model

    write_model(source.model, source.tokenizer, uri, source.manifest, source.seen())


class Writer(NamedTuple):
    write: Callable[[Exportable, str, Dtype], dict[str, Any] | None]  # returns more to report
    casts: bool = False  # the weights to `--dtype`


FORMATS = {
    Format.hf: Writer(_hf, casts=True),
    Format.peft: Writer(_peft, casts=True),
    Format.savedmodel: Writer(_savedmodel),
    Format.tpuflow: Writer(_tpuflow),
}

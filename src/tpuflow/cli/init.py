"""`tpuflow init`."""

import importlib.resources
import json
import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from tpuflow.cli import options
from tpuflow.core.errors import InputError

SUFFIX = ".template"


def init_command(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="It may be new.")] = Path("."),
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Write a small project with a model of your own."""
    if assignments:
        raise InputError("--set: there are no settings yet. Edit settings.yaml once it is written.")
    name = re.sub(r"[^A-Za-z0-9]+", "-", folder.resolve().name).strip("-")[:60] or "my-model"
    templates = importlib.resources.files(__package__).joinpath("starter").iterdir()
    files = {
        folder / template.name.removesuffix(SUFFIX): template.read_text("utf-8")
        for template in sorted(templates, key=lambda found: found.name)
    }
    if taken := [str(path) for path in files if path.exists()]:
        raise InputError(f"DIR: {taken[0]} is there already, so nothing was written. Name another.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_text(text.replace("PROJECT_NAME", json.dumps(name)), "utf-8")
    except OSError as error:
        raise InputError(f"DIR: cannot write to {folder}: {error.strerror}.") from None
    shown = f"Wrote {', '.join(path.name for path in files)}.\n"
    shown += f"Next: tpuflow run {shlex.quote(str(folder / 'settings.yaml'))}"
    options.show({"files": list(map(str, files))}, shown, as_json)

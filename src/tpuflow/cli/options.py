"""The options that commands share, and how a command gives its result."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml
from tabulate import tabulate

from tpuflow.config import locations
from tpuflow.config.settings import Settings
from tpuflow.config.settings_file import load_settings
from tpuflow.core import storage
from tpuflow.core.offline import offline_environment
from tpuflow.core.progress import printable, take_warnings

Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The settings file.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in train.steps=500."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Pipeline = Annotated[str, typer.Option(metavar="train|predict|sweep|command", help="The pipeline.")]
RunId = Annotated[str, typer.Option(metavar="ID", help="Name the run. An id used before resumes.")]
Target = Annotated[
    str, typer.Option(metavar="kubeflow|vertex", help="By default, the one in the settings.")
]
Place = Annotated[
    str,
    typer.Option(
        "--target",
        metavar="kubeflow|vertex|local",
        help="By default the one in the settings, if any.",
    ),
]
Date = Annotated[
    str, typer.Option("--date", metavar="DATE", help="The run's date. By default today.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show what would be sent, and send nothing.")
]


def show(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    text = printable(text)
    if as_json:
        typer.echo(text, err=True)
        typer.echo(json.dumps(_with_warnings(result)))
    else:
        typer.echo(text)


def show_table(result: Mapping[str, Any], rows: Sequence[Sequence[str]], as_json: bool) -> None:
    show(result, tabulate(rows, tablefmt="plain", disable_numparse=True) or "None.", as_json)


def show_document(result: Mapping[str, Any], as_json: bool) -> None:
    plain = json.dumps(_with_warnings(result) if as_json else result)
    # Through JSON, so that YAML finds no shared parts to abbreviate.
    typer.echo(plain if as_json else yaml.safe_dump(json.loads(plain), sort_keys=False))


def _with_warnings(result: Mapping[str, Any]) -> Mapping[str, Any]:
    warnings = take_warnings()
    return {**result, "warnings": [*result.get("warnings", ()), *warnings]} if warnings else result


def is_local(config: Path, target: str, assignments: list[str] | None) -> bool:
    """Whether a command is about this machine's runs, and not a platform's."""
    if target:
        return target == "local"
    settings = load_settings(config, assignments or ())
    return not (settings.kubeflow.host or settings.vertex.project)


def opened(
    config: Path, assignments: list[str] | None, *places: str, reads_sources: bool = False
) -> Settings:
    """Return the settings, for a command that works on storage alone."""
    settings = load_settings(config, assignments or ())
    places += tuple(locations.places(settings).values()) if reads_sources else ()
    schemes = set(map(storage.scheme, (settings.storage, *places)))
    offline = offline_environment(schemes, calls_google=settings.vertex.has_registry)
    os.environ.update(offline, JAX_PLATFORMS="cpu")
    return settings

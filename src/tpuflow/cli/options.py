"""The options that commands share, and how a command gives its result."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml
from tabulate import tabulate

from tpuflow.cli.display import printable

Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The settings file.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in train.steps=500."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Pipeline = Annotated[str, typer.Option(metavar="train|predict", help="The pipeline.")]
RunId = Annotated[str, typer.Option(metavar="ID", help="Name the run. An id used before resumes.")]
Target = Annotated[str, typer.Option(metavar="kubeflow|vertex", help="The platform.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show what would be sent, and send nothing.")
]


def show(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    text = printable(text)
    if as_json:
        typer.echo(text, err=True)
        typer.echo(json.dumps(result))
    else:
        typer.echo(text)


def show_table(result: Mapping[str, Any], rows: Sequence[Sequence[str]], as_json: bool) -> None:
    show(result, tabulate(rows, tablefmt="plain", disable_numparse=True) or "None.", as_json)


def show_document(result: Mapping[str, Any], as_json: bool) -> None:
    plain = json.dumps(result)  # through JSON, so that YAML finds no shared parts to abbreviate
    typer.echo(plain if as_json else yaml.safe_dump(json.loads(plain), sort_keys=False))

"""The options that commands share, and how a command gives its result."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The settings file.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in train.steps=500."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Pipeline = Annotated[str, typer.Option(metavar="train|predict", help="The pipeline.")]
RunId = Annotated[str, typer.Option(metavar="ID", help="Name the run. An id used before resumes.")]


def show(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    if as_json:
        typer.echo(text, err=True)
        typer.echo(json.dumps(result))
    else:
        typer.echo(text)

"""`tpuflow schema`."""

import json

import typer

from tpuflow.cli import options
from tpuflow.config import reference
from tpuflow.core.errors import InputError


def schema_command(assignments: options.Assignments = None, as_json: options.Json = False) -> None:
    """Print the JSON Schema of a settings file, for editors."""
    if assignments:
        raise InputError("--set: the schema is the same for all settings. Remove it.")
    typer.echo(json.dumps(reference.json_schema(), indent=None if as_json else 1))

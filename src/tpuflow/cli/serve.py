"""`tpuflow serve`: answers requests over HTTP."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from tpuflow.cli import options
from tpuflow.config import locations
from tpuflow.config.settings_file import load_settings
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.offline import offline_environment

_CONFIG = "The settings file, <storage>/models/<name> or a model's folder."


def serve_command(
    config: Annotated[
        str, typer.Argument(metavar="CONFIG", envvar="AIP_STORAGE_URI", help=_CONFIG)
    ],
    model: Annotated[
        str, typer.Option(metavar="VERSION", help="Serve this one, and follow no champion.")
    ] = "",
    name: Annotated[str, typer.Option(help="In the routes. By default the settings' name.")] = "",
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="AIP_HTTP_PORT", min=0, max=65535)] = 8080,
    assignments: options.Assignments = None,
) -> None:
    """Serve the champion over KServe's and Vertex AI's protocols."""
    settings = (
        load_settings(config, assignments or ()) if config.endswith((".yaml", ".yml")) else None
    )
    places = [config, model, *([settings.storage, settings.predict.model] if settings else [])]
    os.environ.update(offline_environment(set(map(storage.scheme, places))))
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    if not re.fullmatch(r"([\w][\w.-]*)?", name, re.ASCII):
        raise InputError("--name: should be letters, digits, dots, hyphens or underscores.")
    if not host:  # which would mean every address
        raise InputError("--host: is empty. Name an address, such as 127.0.0.1.")
    from tpuflow.serving.champion import pinned
    from tpuflow.serving.listening import serve
    from tpuflow.serving.resident import Place

    place = Place.of(config, assignments or ())
    name = name or (settings.name if settings else _name_in(place.wanted))
    model = model or str(place.changes.get("predict.model", ""))
    if locations.looks_like_path(model) and not model.startswith(locations.HUB):
        model = locations.absolute(model, Path.cwd())
    serve(pinned(place, model) if model else place, name, host, port)


def _name_in(folder: str) -> str:
    found = re.match(r".*/models/([\w.-]+)(/[^/]+)?$", folder, re.ASCII)
    return found[1] if found else "model"

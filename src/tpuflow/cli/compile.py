"""`tpuflow compile`."""

from pathlib import Path
from typing import Annotated

import typer

from tpuflow.cli import options
from tpuflow.config import overrides
from tpuflow.config.settings import Settings
from tpuflow.config.settings_file import load_settings, settings_from
from tpuflow.config.targets import TARGETS
from tpuflow.core import progress
from tpuflow.core.errors import InputError
from tpuflow.preflight import checks

# With no settings file, the run form must be given a source and a storage.
_BLANK = {"name": "tpuflow", "storage": "", "model": {"name": "cnn"}}


def compile_command(
    config: Annotated[
        Path | None, typer.Argument(metavar="[CONFIG]", help="Gives the run form its defaults.")
    ] = None,
    target: Annotated[
        str, typer.Option(metavar="kubeflow|vertex", help="Compile for one target, not both.")
    ] = "",
    image: Annotated[str, typer.Option(help="The container image that the steps run in.")] = "",
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("compiled"),
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Compile the pipelines and their components to YAML."""
    from tpuflow.components.library import PLACEHOLDER_IMAGE
    from tpuflow.pipelines.compiler import compile_target

    settings = _settings(config, [*(assignments or ()), *([f"image={image}"] if image else ())])
    try:
        files = [
            f for t in ([target] if target else TARGETS) for f in compile_target(settings, t, out)
        ]
    except OSError as error:
        raise InputError(f"--out: cannot write to {out}: {error.strerror}.") from None
    if not settings.image:
        progress.warn(
            f"there is no image, so the YAML names the placeholder {PLACEHOLDER_IMAGE} "
            "and cannot run on a cluster. Give one with --image.",
        )
    pipelines = [str(file) for file in files if file.parent.name in TARGETS]
    components = [str(file) for file in files if file.parent.name not in TARGETS]
    text = "\n".join([*pipelines, f"and {len(components)} components beside them"])
    options.show({"pipelines": pipelines, "components": components}, text, as_json)


def _settings(config: Path | None, assignments: list[str]) -> Settings:
    if config:
        settings = load_settings(config, assignments)
    else:
        settings = settings_from(_BLANK, overrides.parse(assignments))
    checks.check_compilable(settings)
    return settings

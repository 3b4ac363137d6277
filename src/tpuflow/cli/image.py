"""`tpuflow image`."""

from pathlib import Path
from typing import Annotated

import typer

from tpuflow.cli import options
from tpuflow.config.settings_file import load_settings
from tpuflow.core.errors import InputError
from tpuflow.image import build


def image_command(
    config: options.Config,
    variant: Annotated[
        str, typer.Option(metavar="tpu|cpu|gpu", help="gpu builds gpu_image; the others, image.")
    ] = "tpu",
    code: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Your modules, and a requirements.txt.")
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Other files of --code to put in, such as '*.yaml'."),
    ] = None,
    push: Annotated[bool, typer.Option(help="Push the image once it is built.")] = True,
    base: Annotated[str, typer.Option(metavar="IMAGE", help="Another base image.")] = "",
    builder: Annotated[
        str, typer.Option(metavar="docker|podman|buildah", help="By default, the first that works.")
    ] = "",
    builder_option: Annotated[
        list[str] | None, typer.Option(metavar="OPTION", help="Passed on to the builder's build.")
    ] = None,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Build and push the image that the settings name."""
    key = "gpu_image" if variant == "gpu" else "image"
    settings = load_settings(config, assignments or ())
    if include and not code:
        raise InputError("--include: names files within --code. Give that too.")
    if not (tag := getattr(settings, key)):
        raise InputError(f"{key}: is needed. Name it as in registry.example.com/tpuflow:1.")
    extra = [*(builder_option or ()), *([f"--build-arg=BASE={base}"] if base else ())]
    bundled = build.Code(code, include or (), settings.storage) if code else None
    build.build_image(tag, variant, bundled, builder, extra, push)
    result = {"image": tag, "variant": variant, "pushed": push}
    options.show(result, f"Built {'and pushed ' * push}{tag}", as_json)

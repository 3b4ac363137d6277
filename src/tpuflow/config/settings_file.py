"""From a YAML file and `--set` to typed settings."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tpuflow.config import hardware, locations, overrides, yaml_text
from tpuflow.config.settings import Settings
from tpuflow.core import user_code
from tpuflow.core.errors import InputError
from tpuflow.core.validation import validate


def load_settings(
    path: str | os.PathLike[str], assignments: Iterable[str] = (), accelerator: str = ""
) -> Settings:
    """Read a settings file, apply `KEY=VALUE` assignments, and make its paths absolute.

    `accelerator` is taken where the settings name none, or leave the choice open to it.
    """
    try:
        with open(path, "rb") as file:
            content = file.read(yaml_text.MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    document = yaml_text.parse(content, str(path))
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold settings, one a line, starting with 'name: my-model'.")
    settings = settings_from(document, overrides.parse(assignments))
    is_unset = "accelerator" not in settings.model_fields_set and not settings.launch.hosts
    if accelerator and (
        is_unset
        or hardware.accelerator(accelerator).chip in hardware.left_open(settings.accelerator)
    ):
        settings = settings.model_copy(update={"accelerator": accelerator})
    user_code.look_in(folder := Path(path).absolute().parent)
    return _anchor(settings, folder)


def settings_from(document: Mapping[str, Any], changes: Iterable[tuple[str, Any]]) -> Settings:
    changed = overrides.apply(document, changes)
    return validate(Settings, _without_blanks(changed, Settings))


def _without_blanks(document: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """Drop known keys that have no value. Unknown ones stay, to be reported."""
    fields = getattr(kind, "model_fields", None)
    result = {}
    for key, value in document.items():
        field = fields.get(key) if fields else None
        if isinstance(value, dict):
            result[key] = _without_blanks(value, field and field.annotation)
        elif value is not None or (fields and not field):
            result[key] = value
    return result


def _anchor(settings: Settings, folder: Path) -> Settings:
    changes = {
        "storage": locations.absolute(settings.storage, folder),
        "data.source": locations.absolute_source(settings.data.source, folder),
        "data.manual_dir": locations.absolute(settings.data.manual_dir, folder),
        "kubeflow.ca_cert": locations.absolute(settings.kubeflow.ca_cert, folder),
        "predict.source": locations.absolute_source(settings.predict.source, folder),
    }
    model = settings.predict.model
    if locations.looks_like_path(model) or (model != "champion" and os.path.isdir(folder / model)):
        changes["predict.model"] = locations.absolute(model, folder)
    if locations.tokenizer_path(settings.data.tokenizer):
        changes["data.tokenizer"] = locations.absolute(settings.data.tokenizer, folder)
    origin = settings.model.init_from
    if locations.looks_like_path(origin) or (origin and os.path.isdir(folder / origin)):
        changes["model.init_from"] = locations.absolute(origin, folder)
    return settings_from(settings.model_dump(), changes.items())

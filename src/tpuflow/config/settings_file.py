"""From a YAML file and `--set` to typed settings."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tpuflow.config import extending, hardware, locations, overrides, sources
from tpuflow.config.settings import Settings
from tpuflow.core import storage, user_code
from tpuflow.core.errors import InputError
from tpuflow.core.validation import validate


def load_settings(
    path: str | os.PathLike[str], assignments: Iterable[str] = (), accelerator: str = ""
) -> Settings:
    """Read a settings file, apply `KEY=VALUE` assignments, and make its paths absolute.

    `accelerator` is taken where the settings name none, or leave the choice open to it.
    """
    *bases, (folder, own) = extending.layers(Path(path))
    documents = [*(_anchored(*base) for base in bases), own]
    settings = settings_from(
        functools.reduce(extending.merged, documents), overrides.parse(assignments)
    )
    is_unset = "accelerator" not in settings.model_fields_set and not settings.launch.hosts
    if accelerator and (
        is_unset
        or hardware.accelerator(accelerator).chip in hardware.left_open(settings.accelerator)
    ):
        settings = settings.model_copy(update={"accelerator": accelerator})
    with_code = (base.folder for base in reversed(bases) if _names_code(base.document))
    user_code.look_in(folder if _names_code(own) else next(with_code, folder))
    return settings_from(_anchored(folder, settings.model_dump()), ())


def settings_from(document: Mapping[str, Any], changes: Iterable[tuple[str, Any]]) -> Settings:
    changed = overrides.apply(document, changes)
    if extending.KEY in changed:
        raise InputError(
            "extends: works only in a file. For a pipeline of your own, give that file to "
            "`components.load` as `config`."
        )
    return validate(Settings, _without_blanks(changed, Settings))


def _without_blanks(document: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """Drop known keys that have no value. Unknown ones stay, to be reported."""
    fields = getattr(kind, "model_fields", None)
    result = {}
    for key, value in document.items():
        field = fields.get(key) if fields else None
        if isinstance(value, dict) and not (field and field.annotation is str):
            result[key] = _without_blanks(value, field and field.annotation)
        elif value is not None or (fields and not field):
            result[key] = value
    return result


def _value(document: Any, key: str) -> Any:
    for name in key.split("."):
        document = document.get(name) if isinstance(document, Mapping) else None
    return document


def _names_code(document: Mapping[str, Any]) -> bool:
    keys = ("model.name", "task", "train.optimizer", "data.source", "predict.source")
    mixture = _value(document, "data.mixture")
    mixed = (_value(it, "source") for it in mixture) if isinstance(mixture, list) else ()
    named = (
        str(it).removeprefix(locations.TFDS)
        for it in (*mixed, *(_value(document, k) for k in keys))
    )
    listed = f"{_value(document, 'evaluate.metrics')} {_value(document, 'promote.metric')}"
    return bool(document.get("command")) or ":" in listed or any(map(user_code.is_reference, named))


def _held_out(named: str, source: str, folder: Path) -> str:
    """A bare name is a path only if it is there, and cannot be meant as a part of the source."""
    if not re.search(r"[/*]", named):
        paths = [locations.source_path(entry) for entry in sources.entries(source)]
        are_local = all(path and storage.is_local(path) for path in paths)
        own = [Path(locations.split_glob(path)[0]) for path in paths if are_local]
        is_inside = any(it == folder / named or (it / named).exists() for it in own)
        is_plain = (folder / named).is_file() or all(it.is_file() for it in own)
        if not (are_local and is_plain and (folder / named).exists()) or is_inside:
            return named
    return locations.absolute(named, folder)


def _anchored(folder: Path, document: Mapping[str, Any]) -> dict[str, Any]:
    """Make its paths absolute. What is no text is left for validation to refuse."""

    def is_model_path(text: str) -> bool:
        return locations.looks_like_path(text) or (
            text != "champion" and os.path.isdir(folder / text)
        )

    tests: dict[str, Any] = dict.fromkeys(("storage", "data.manual_dir", "kubeflow.ca_cert"), bool)
    tests |= dict.fromkeys(("predict.model", "model.init_from"), is_model_path)
    tests["data.tokenizer"] = locations.tokenizer_path
    tests["data.chat_template"] = locations.template_path
    tests["predict.json_schema"] = locations.schema_path
    tests["model.lora.adapter"] = locations.adapter_path
    changes: dict[str, Any] = {
        key: locations.absolute(text, folder)
        for key, is_path in tests.items()
        if isinstance(text := _value(document, key), str) and text and is_path(text)
    }
    for key in ("data.source", "predict.source"):
        with contextlib.suppress(ValueError):
            changes[key] = locations.absolute_source(sources.as_text(_value(document, key)), folder)
    with contextlib.suppress(ValueError, TypeError, KeyError):
        if mixture := _value(document, "data.mixture"):
            changes["data.mixture"] = [
                it | {"source": locations.absolute_source(sources.as_text(it["source"]), folder)}
                for it in mixture
            ]
    mixed = (p for it in changes.get("data.mixture", ()) for p in sources.entries(it["source"]))
    source = sources.joined(mixed) or changes.get("data.source", "")
    for key in ("data.splits.validation", "data.splits.test"):
        if isinstance(named := _value(document, key), str) and named:
            changes[key] = _held_out(named, source, folder)
    return overrides.apply(document, changes.items())

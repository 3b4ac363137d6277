"""The run form: its fields, the settings that they stand for, and how text crosses KFP."""

import os
import re
import secrets
import time
import urllib.parse
from collections.abc import Mapping
from typing import Any

import yaml

from tpuflow.config import overrides, yaml_text
from tpuflow.config.settings import Settings
from tpuflow.config.settings_file import settings_from
from tpuflow.core.errors import InputError

_SHARED = {"accelerator": "accelerator", "storage": "storage"}
FIELDS = {
    "train": {
        "data_source": "data.source",
        "model": "model.name",
        "steps": "train.steps",
        "batch_size": "train.batch_size",
        "learning_rate": "train.learning_rate",
        "seed": "train.seed",
        **_SHARED,
    },
    "sweep": {
        "data_source": "data.source",
        "model": "model.name",
        "steps": "train.steps",
        **_SHARED,
    },
    "command": {"command": "command", "data_source": "data.source", **_SHARED},
    "predict": {
        "data_source": "predict.source",
        "model": "predict.model",
        "batch_size": "predict.batch_size",
        **_SHARED,
    },
}

# KFP replaces these wherever they stand in a parameter, and its database refuses characters
# beyond U+FFFF, so text that holds one is escaped.
_REWRITTEN = re.compile(r"python3|/kfp-workspace|\{\{|\[\[|\$\(|\$\$|[\U00010000-\U0010ffff]")
_UNSAFE = re.compile(r"[%{$\U00010000-\U0010ffff]|(?<=\[)\[|(?<=python)3|/(?=kfp)")
# What Kubeflow itself adds to the name of a run from the UI's form, and of one from a schedule.
_NAME_NOISE = re.compile(r"^run of |(-[0-9a-f]{12})? \([0-9a-f]{5}\)$|(?<=\d)-\d{6,10}$")
_LINE_BREAK = re.compile(r"[\r\n\x85\u2028\u2029]")
_ESCAPED = "escaped:"
_UNSET = ("", -1)  # not None, which kfp.local cannot pass for a number


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


def run_id_for(given: str, platform_id: str, run_name: str) -> str:
    """The step and the client each work this out, so it depends on nothing else."""
    if given := unshield(given.strip()):
        return given
    if not (platform_id and run_name):
        return platform_id or new_run_id()
    words = re.findall("[a-z0-9]+", _NAME_NOISE.sub("", run_name.lower()))
    return f"{'-'.join(words)[:60].rstrip('-') or 'run'}-{platform_id.replace('-', '')[:10]}"


def scheduled_name() -> str:
    """Kubeflow gives a scheduled run's steps no name, but their pods' names start with it."""
    pod = os.environ.get("KFP_POD_NAME", "")
    found = re.fullmatch(r"(.+-\d+-\d{6,10})(-[a-z-]+)?-\d+", pod)
    return found[1] if found else ""


def shield(text: str) -> str:
    if not _REWRITTEN.search(text) and not text.startswith(_ESCAPED):
        return text
    return _ESCAPED + _UNSAFE.sub(_percent, text)


def on_one_line(text: str) -> str:
    """For a default: the form's box drops a line break, and KFP's own header in the YAML breaks."""
    if not _LINE_BREAK.search(text):
        return shield(text)
    escaped = _ESCAPED + _UNSAFE.sub(_percent, text)
    return _LINE_BREAK.sub(_percent, escaped)


def _percent(found: re.Match[str]) -> str:
    return "%" + found[0].encode().hex("%").upper()


def unshield(text: str) -> str:
    escaped = text.startswith(_ESCAPED)
    return urllib.parse.unquote(text.removeprefix(_ESCAPED)) if escaped else text


def defaults(settings: Settings, pipeline: str) -> dict[str, Any]:
    """Return the settings file's value for each field."""
    document = settings.model_dump()
    document["predict"]["batch_size"] = settings.predict.batch_size or -1
    document["train"] |= {key: document["train"][key] or -1 for key in ("steps", "batch_size")}
    document["train"]["learning_rate"] = settings.train.learning_rate or -1.0
    values = {}
    for field, key in FIELDS[pipeline].items():
        value: Any = document
        for name in key.split("."):
            value = value[name]
        values[field] = on_one_line(value) if isinstance(value, str) else value
    return values


def storage_in(parameters: Mapping[str, Any] | None, default: str) -> str:
    """Return the storage that a run's form names."""
    return unshield(str((parameters or {}).get("storage", "")).strip()).rstrip("/") or default


def merge(document: str, pipeline: str, form: Mapping[str, Any], extra: str) -> Settings:
    """Apply the form to the settings file, and the overrides to both."""
    parsed = yaml_text.parse(unshield(document), "settings")
    if not isinstance(parsed, dict):
        raise InputError("settings: must be the text of a settings file, and not its path.")
    changes = []
    for field, key in FIELDS[pipeline].items():
        value = form.get(field, "")
        value = unshield(value.strip()) if isinstance(value, str) else value
        if value not in _UNSET:
            changes.append((key, value))
    return settings_from(parsed, changes + overrides.parse(overrides.split(unshield(extra))))


def as_document(settings: Settings) -> str:
    """What differs from the defaults, as a person would write it."""
    changed = settings.model_dump(mode="json", exclude_defaults=True)
    return yaml.safe_dump(changed, sort_keys=False, allow_unicode=True, width=1000)

"""How settings name places: paths, URIs, and the forms of a `tfds:` source."""

import os
import re
from pathlib import Path

from tpuflow.config import sources
from tpuflow.config.settings import Settings
from tpuflow.core import storage, user_code

TFDS, HUB, SYNTHETIC = "tfds:", "hf:", "synthetic"
BYTES, PROTEIN = "bytes", "protein"  # the built-in tokenizers
CHATML = "chatml"  # the built-in chat template
_BUILDER_FILE = re.compile(r"(.+\.py)(?::(\w+))?")


def absolute(location: str, folder: Path) -> str:
    location = location.removeprefix("file://")
    if not location or not storage.is_local(location):
        return location.rstrip("/")
    return os.path.normpath(folder / os.path.expanduser(location))


def looks_like_path(text: str) -> bool:
    return not text.startswith(HUB) and ("/" in text or text.startswith((".", "~")))


def tokenizer_path(tokenizer: str) -> str:
    return "" if tokenizer in (BYTES, PROTEIN) or tokenizer.startswith(HUB) else tokenizer


def template_path(template: str) -> str:
    return "" if template == CHATML or template.startswith(HUB) else template


def schema_path(schema: str) -> str:
    return "" if schema.lstrip().startswith("{") else schema


def adapter_path(adapter: str) -> str:
    return "" if adapter.startswith(HUB) else adapter


def data_sources(settings: Settings) -> dict[str, str]:
    """All that the splits are read from, by key."""
    data = settings.data
    named = {"data.mixture" if data.mixture else "data.source": data.all_sources}
    return named | {f"data.splits.{split}": it for split, it in data.splits.elsewhere.items()}


def builder_file(source: str) -> tuple[str, str] | None:
    """Return the path and the class name, if any, of `tfds:FILE.py[:Class]`."""
    match = source.startswith(TFDS) and _BUILDER_FILE.fullmatch(source.removeprefix(TFDS))
    return (match[1], match[2] or "") if match else None


def source_path(source: str) -> str:
    """Return the file or folder that a source names, or nothing for a name such as `tfds:mnist`."""
    if not source.startswith(TFDS):
        return "" if source == SYNTHETIC or user_code.is_reference(source) else source
    if builder := builder_file(source):
        return builder[0]
    # A catalogue name may hold a slash too (`name/config`), so a folder must be unmistakable.
    rest = source.removeprefix(TFDS)
    return rest if rest.startswith(("/", ".", "~")) or not storage.is_local(rest) else ""


def split_glob(path: str) -> tuple[str, str]:
    """Return the folder before the first wildcard and the pattern, or else the path alone."""
    found = re.fullmatch(r"([^*?\[]*)/([^/]*[*?\[].*)", path, re.DOTALL)
    if not found or storage.exists(path):
        return path, ""
    folder, pattern = found[1] or "/", found[2]
    head, _, rest = pattern.partition("/")
    while rest and storage.exists(storage.join(folder, head)):  # a folder such as `data [old]`
        folder, pattern = storage.join(folder, head), rest
        head, _, rest = pattern.partition("/")
    return folder, pattern


def absolute_source(source: str, folder: Path) -> str:
    return sources.joined(_absolute_entry(entry, folder) for entry in sources.entries(source))


def _absolute_entry(source: str, folder: Path) -> str:
    if not (path := source_path(source)):
        return source
    prefix = TFDS if source.startswith(TFDS) else ""
    return prefix + absolute(path, folder) + source.removeprefix(prefix).removeprefix(path)


def places(settings: Settings) -> dict[str, str]:
    """Return every path or URI that the settings name, by key."""
    model, origin = settings.predict.model, settings.model.init_from
    found = {
        "storage": settings.storage,
        **{k: it for pair in data_sources(settings).items() for k, it in _paths(*pair).items()},
        "data.manual_dir": settings.data.manual_dir,
        "data.tokenizer": tokenizer_path(settings.data.tokenizer),
        "data.chat_template": template_path(settings.data.chat_template),
        "model.lora.adapter": adapter_path(settings.model.lora.adapter),
        "model.init_from": origin if looks_like_path(origin) else "",
        **_paths("predict.source", settings.predict.source),
        "predict.model": model if looks_like_path(model) else "",
        "predict.json_schema": schema_path(settings.predict.json_schema),
    }
    return {key: place for key, place in found.items() if place}


def schemes(settings: Settings) -> set[str]:
    return set(map(storage.scheme, places(settings).values()))


def _paths(key: str, source: str) -> dict[str, str]:
    paths = list(map(source_path, sources.entries(source)))
    return {f"{key}[{at}]" if paths[1:] else key: path for at, path in enumerate(paths)}

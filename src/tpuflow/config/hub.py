"""Files from the Hugging Face Hub, named as `hf:OWNER/NAME` or `hf:OWNER/NAME@REVISION`."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

from tpuflow.config.locations import HUB
from tpuflow.core import storage
from tpuflow.core.errors import InputError, TpuflowError

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
DESCRIPTIONS = [
    "adapter_config.json",
    "head_config.json",
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.txt",
    "chat_template.jinja",
    TOOL_TEMPLATE,
    # Those of sentence-transformers.
    "modules.json",
    "*_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
]


def describe(key: str, location: str) -> tuple[str, str]:
    """Fetch a model's small files. Return their folder, and the location pinned to its commit."""
    name, revision = _parts(location)
    with _explained(key, location):
        from huggingface_hub import snapshot_download

        folder = snapshot_download(name, revision=revision, allow_patterns=DESCRIPTIONS)
    return folder, f"{HUB}{name}@{os.path.basename(folder)}"


def copy(key: str, location: str, file: str, target: str) -> None:
    name, revision = _parts(location)
    with tempfile.TemporaryDirectory() as passing:
        with _explained(key, location, file):
            from huggingface_hub import hf_hub_download

            # A pod's disk holds one file of a large model, whereas a laptop's cache saves time.
            cache = None if storage.is_local(target) else passing
            path = hf_hub_download(name, file, revision=revision, cache_dir=cache)
        storage.copy(path, target)


def _parts(location: str) -> tuple[str, str | None]:
    name, _, revision = location.removeprefix(HUB).strip().partition("@")
    return name, revision or None


@contextlib.contextmanager
def _explained(key: str, location: str, file: str = "") -> Iterator[None]:
    from huggingface_hub import errors, utils

    utils.disable_progress_bars()
    try:
        yield
    except errors.HFValidationError:
        raise InputError(
            f"{key}: {location!r:.100} is no name on the Hub. Write hf:OWNER/NAME, or name a "
            "folder without hf:."
        ) from None
    except Exception as error:
        answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        status, wanted = getattr(answer, "status_code", None), f"{location} {file}".strip()
        if status in (401, 403, 404):
            raise InputError(
                f"{key}: the Hub does not give {wanted} (HTTP {status}). Check the name, and that "
                "it has safetensors. A gated or private model needs a token in HF_TOKEN."
            ) from None
        raise TpuflowError(f"{key}: cannot fetch {wanted}: {error!s:.300}") from None

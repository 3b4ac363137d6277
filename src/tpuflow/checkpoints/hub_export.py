"""Writes a stored model as a folder that `transformers` loads, a chunk at a time."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from tpuflow.checkpoints import safetensors
from tpuflow.checkpoints.chunks import Chunks, open_chunks
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.data.text.chat import PLAIN_TEMPLATE
from tpuflow.data.text.tokenizer import Tokenizer
from tpuflow.data.text.tokenizer_files import CONFIG_FILE, GENERATION_FILE, TOKENIZER_FILE
from tpuflow.engine.network import weight_shapes
from tpuflow.models import catalogue
from tpuflow.runs.registry import Model


def has_hub_form(model: str) -> bool:
    return hasattr(catalogue.hub_terms(model), "config_of")


def write_hub_model(model: Model, tokenizer: str, target: str, dtype: str) -> None:
    """`tokenizer` is a folder. `config.json` comes last, so half an export does not load."""
    spec, config = model.spec, model.spec.make_config()
    if not has_hub_form(spec.name):
        raise InputError(f"--format: a {spec.name} has no Hugging Face form. Use tpuflow.")
    terms = catalogue.hub_terms(spec.name)
    described = terms.config_of(config, spec.preprocessing.row.length)
    weights, shapes = weight_shapes(spec.without_lora()), dict[str, tuple[int, ...]]()
    for weight, shape in weights.items():
        names = terms.tensor_names(config, weight)
        shapes |= {names: shape} if isinstance(names, str) else dict.fromkeys(names, shape[1:])
    with open_chunks(model.arrays, "weights", model.checksums) as stored:
        pieces = (piece for weight in weights for piece in _merged(model, stored, weight))
        safetensors.write_tensors(target, shapes, dtype, pieces)
    storage.copy_folder(tokenizer, target)
    named = json.loads(storage.read(storage.join(tokenizer, CONFIG_FILE)))
    if spec.preprocessing.has_chats and not named.get("chat_template"):
        named["chat_template"] = PLAIN_TEMPLATE
        storage.write(storage.join(target, CONFIG_FILE), json.dumps(named, indent=1).encode())
    special = _special_ids(tokenizer, named)
    ends = Tokenizer.in_folder(target).end_tokens(spec.preprocessing)
    special["eos_token_id"] = ends if len(ends) > 1 else ends[0]
    generation = {name: token for name, token in special.items() if token is not None}
    generation |= spec.preprocessing.generation | {"eos_token_id": special["eos_token_id"]}
    generation.pop("_from_model_config", None)
    storage.write(storage.join(target, GENERATION_FILE), json.dumps(generation, indent=1).encode())
    described |= special | {"dtype": dtype, "torch_dtype": dtype}
    storage.write(storage.join(target, "config.json"), json.dumps(described, indent=1).encode())


def _merged(model: Model, stored: Chunks, weight: str) -> Iterator[np.ndarray]:
    merged, config = catalogue.model_class(model.spec.name).merged, model.spec.make_config()
    adapters = {
        name: np.concatenate([values for _, values in stored.read(name)])
        for name in stored.shapes
        if name.startswith(f"{weight}_lora")
    }
    for span, values in stored.read(weight):
        yield merged(config, weight, {weight: values} | {n: a[span] for n, a in adapters.items()})


def _special_ids(folder: str, named: dict[str, Any]) -> dict[str, Any]:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_buffer(storage.read(storage.join(folder, TOKENIZER_FILE)))
    return {
        f"{kind}_id": tokenizer.token_to_id(named[kind]) if named.get(kind) else None
        for kind in ("bos_token", "eos_token", "pad_token")
    }

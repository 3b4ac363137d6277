"""Brings a tokenizer into storage, as a folder that `transformers` loads too."""

import hashlib
import json
import posixpath
from typing import Any

import tokenizers

from tpuflow.config import hub
from tpuflow.config.locations import BYTES, HUB, PROTEIN
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.json_file import read_object
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import fingerprint

TOKENIZER_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
GENERATION_FILE = "generation_config.json"
BEGIN, END = "<|begin|>", "<|end|>"  # of `bytes`, where they are 256 and 257
USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", END, "[SEP]")
RESIDUES = "ACDEFGHIKLMNPQRSTVWYBOUXZ"  # the twenty usual, the rare, and the undecided
_KEY = "data.tokenizer"


def store_tokenizer(location: str, layout: Layout) -> str:
    """Return the fingerprint of a built-in one, `hf:NAME`, a `tokenizer.json`, or its folder."""
    if location.startswith(HUB):
        content, config, generation = _read(hub.describe(_KEY, location)[0], location)
    elif location == BYTES:
        content, config, generation = _of_bytes(), {"bos_token": BEGIN, "eos_token": END}, {}
    elif location == PROTEIN:
        content, config, generation = (
            _of_residues(),
            {"eos_token": "<eos>", "mask_token": "<mask>"},
            {},
        )
    else:
        content, config, generation = _read(location, location)
    config = _completed(config, content, location)
    used = [config.get(key) for key in ("bos_token", "eos_token", "chat_template")]
    also = [config.get("mask_token"), bool(config.get("clean_up_tokenization_spaces"))]
    name = fingerprint(
        hashlib.sha256(content).hexdigest(), used, also, generation.get("eos_token_id")
    )
    if content == _of_bytes() and used == [BEGIN, END, None]:
        name = BYTES
    # The rest belongs to one model, and several may share this folder.
    generation = {key: generation[key] for key in generation.keys() & {"eos_token_id"}}
    files = {TOKENIZER_FILE: content, CONFIG_FILE: json.dumps(config, indent=1).encode()}
    _keep(
        layout,
        name,
        files | ({GENERATION_FILE: json.dumps(generation).encode()} if generation else {}),
    )
    return name


def adopt_tokenizer(folder: str, name: str, layout: Layout) -> None:
    """Take in the tokenizer of a stored model, which may come from other storage."""
    names = {TOKENIZER_FILE, CONFIG_FILE, GENERATION_FILE} & set(storage.children(folder))
    _keep(layout, name, {file: storage.read(storage.join(folder, file)) for file in names})


def vocabulary_in(folder: str) -> dict[str, int]:
    """Empty where there is no tokenizer."""
    if not storage.is_file(uri := storage.join(folder, TOKENIZER_FILE)):
        return {}
    return tokenizers.Tokenizer.from_buffer(storage.read(uri)).get_vocab()


def _keep(layout: Layout, name: str, files: dict[str, bytes]) -> None:
    """Write those that are missing or damaged."""
    for file, content in files.items():
        if not storage.is_file(uri := layout.tokenizer(name, file)) or storage.read(uri) != content:
            storage.write(uri, content)


def _read(path: str, named: str) -> tuple[bytes, dict[str, Any], dict[str, Any]]:
    file = path if storage.is_file(path) else storage.join(path, TOKENIZER_FILE)
    if not storage.is_file(file):
        raise InputError(
            f"{_KEY}: there is no {TOKENIZER_FILE} at {named}. Name such a file, a folder with "
            "one, hf:NAME, bytes or protein."
        )

    def beside(name: str) -> str:
        return storage.join(posixpath.dirname(file), name)

    config = read_object(_KEY, beside("special_tokens_map.json"))
    config |= read_object(_KEY, beside(CONFIG_FILE))
    if storage.is_file(beside("chat_template.jinja")):
        config["chat_template"] = storage.read(beside("chat_template.jinja")).decode("utf-8-sig")
    return storage.read(file), config, read_object(_KEY, beside(GENERATION_FILE))


def _completed(given: dict[str, Any], content: bytes, named: str) -> dict[str, Any]:
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(content)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"{_KEY}: {named} is not a {TOKENIZER_FILE} of Hugging Face's tokenizers "
            f"({error!s:.100}). Save one with transformers' save_pretrained."
        ) from None
    config = {
        key: value.get("content") if key.endswith("_token") and isinstance(value, dict) else value
        for key, value in given.items()
        if key != "auto_map"  # which names code that does not come along
    }
    if isinstance(named_templates := config.get("chat_template"), list):
        by_name = {entry.get("name"): entry.get("template") for entry in named_templates}
        config["chat_template"] = by_name.get("default")
    ends = [end for end in (config.get("eos_token"), *USUAL_ENDS) if isinstance(end, str)]
    end = next((end for end in ends if tokenizer.token_to_id(end) is not None), None)
    if not end:
        raise InputError(
            f"{_KEY}: {named} has no token that ends a document. Name one as eos_token in a "
            f"{CONFIG_FILE} beside it."
        )
    generic = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return generic | config | {"eos_token": end}


def _of_bytes() -> bytes:
    """Byte-level BPE with no merges, numbered so that each byte is its own token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    model = tokenizers.models.BPE({letter: byte for byte, letter in enumerate(letters)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([BEGIN, END])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        f"{BEGIN} $A", special_tokens=[(BEGIN, 256)]
    )
    return tokenizer.to_str().encode()


def _of_residues() -> bytes:
    special = ["<pad>", "<cls>", "<eos>", "<mask>"]
    numbers = {token: number for number, token in enumerate([*special, *RESIDUES])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, [], unk_token="X"))
    capitals = [tokenizers.normalizers.Replace(letter.lower(), letter) for letter in RESIDUES]
    no_spaces = tokenizers.normalizers.Replace(tokenizers.Regex(r"\s"), "")
    tokenizer.normalizer = tokenizers.normalizers.Sequence([no_spaces, *capitals])
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<cls> $A <eos>", "<cls> $A <eos> $B:1 <eos>:1", [("<cls>", 1), ("<eos>", 2)]
    )
    return tokenizer.to_str().encode()

"""Brings a tokenizer into storage, as a folder that `transformers` loads too."""

import hashlib
import io
import json
import posixpath
import re
from collections.abc import Mapping
from typing import Any

import tokenizers

from tpuflow.config import hub
from tpuflow.config.locations import BYTES, CHATML, HUB, PROTEIN
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.json_file import read_object
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import fingerprint
from tpuflow.data.text.chat import Chat, templates_in
from tpuflow.data.text.templates import CHATML_TEMPLATE, with_defaults

TOKENIZER_FILE, CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
GENERATION_FILE = "generation_config.json"
BEGIN, END = "<|begin|>", "<|end|>"  # of `bytes`, where they are 256 and 257
USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", END, "[SEP]")
RESIDUES = "ACDEFGHIKLMNPQRSTVWYBOUXZ"  # the twenty usual, the rare, and the undecided
MAX_TEMPLATE_BYTES = 2**20
_KEY = "data.tokenizer"


def store_tokenizer(
    location: str, layout: Layout, template: str = "", variables: Mapping[str, Any] | None = None
) -> str:
    """Return the fingerprint of a built-in one, `hf:NAME`, a `tokenizer.json`, or its folder.

    `template` and `variables` are `data.chat_template` and `data.chat_template_kwargs`.
    """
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
    templates = _named_templates(template, content) if template else templates_in(config)
    if variables and not templates:
        raise InputError("data.chat_template_kwargs: there is no template. Set data.chat_template.")
    templates = {
        name: with_defaults(it, variables) if variables else it for name, it in templates.items()
    }
    if len(templates) > 1:
        config["chat_template"] = [{"name": name, "template": it} for name, it in templates.items()]
    elif templates or "chat_template" in config:
        config["chat_template"] = templates.get("default")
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


def _named_templates(named: str, content: bytes) -> dict[str, str]:
    key = "data.chat_template"
    if named == CHATML:
        if tokenizers.Tokenizer.from_buffer(content).token_to_id("<|im_end|>") is None:
            raise InputError(f"{key}: chatml needs the token <|im_end|>. Name a Jinja file.")
        return {"default": CHATML_TEMPLATE}
    if storage.is_file(named) if not named.startswith(HUB) else False:
        found = {"default": _text_of(named)}
    else:
        found = templates_in(
            _config_in(hub.describe(key, named)[0] if named.startswith(HUB) else named)
        )
    if not any("messages" in source for source in found.values()):
        raise InputError(
            f"{key}: there is no chat template in {named!r:.200}. Name a Jinja file, a tokenizer's "
            "folder, hf:OWNER/NAME or chatml."
        )
    Chat({"chat_template": found["default"]})  # which refuses one that does not parse
    return found


def _text_of(uri: str) -> str:
    with storage.open_file(uri) as file:
        content = file.read(MAX_TEMPLATE_BYTES + 1)
    try:
        if len(content) <= MAX_TEMPLATE_BYTES:
            return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError:
        pass
    raise InputError(f"data.chat_template: {uri} is not UTF-8 text of up to 1 MB. Save it so.")


def _config_in(folder: str) -> dict[str, Any]:
    config = read_object(_KEY, storage.join(folder, "special_tokens_map.json"))
    config |= read_object(_KEY, storage.join(folder, CONFIG_FILE))
    files = {"default": "chat_template.jinja", "tool_use": hub.TOOL_TEMPLATE}
    uris = {name: storage.join(folder, file) for name, file in files.items()}
    if storage.is_file(uris["default"]):
        config["chat_template"] = [
            {"name": name, "template": _text_of(uri)}
            for name, uri in uris.items()
            if storage.is_file(uri)
        ]
    return config


def _of_word_pieces(uri: str, config: Mapping[str, Any]) -> bytes:
    """The first models of BERT's kind were published with their vocabulary alone."""
    with storage.local_copy(uri) as path:
        built = tokenizers.BertWordPieceTokenizer(
            path,
            lowercase=config.get("do_lower_case", True),
            strip_accents=config.get("strip_accents"),
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        )
    return built.to_str().encode()


def _read(path: str, named: str) -> tuple[bytes, dict[str, Any], dict[str, Any]]:
    file = path if storage.is_file(path) else storage.join(path, TOKENIZER_FILE)
    folder = posixpath.dirname(file)
    config, words = _config_in(folder), storage.join(folder, "vocab.txt")
    if not storage.is_file(file):
        is_bert = re.fullmatch(
            "(Distil)?BertTokenizer(Fast)?", config.get("tokenizer_class") or "BertTokenizer"
        )
        if is_bert and storage.is_file(words) and b"[CLS]" in storage.read(words):
            return _of_word_pieces(words, config), config, {}
        raise InputError(
            f"{_KEY}: there is no {TOKENIZER_FILE} at {named}. Name such a file, a folder with "
            "one, hf:NAME, bytes or protein."
        )
    return storage.read(file), config, read_object(_KEY, storage.join(folder, GENERATION_FILE))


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

"""The files beside an export's weights: how its inputs are read, and how it generates or pools."""

import json
from typing import Any

import tokenizers

from tpuflow.core import storage
from tpuflow.core.schema import TEXT, Framing
from tpuflow.data.text.chat_tokenizer import ChatTokenizer
from tpuflow.data.text.templates import PLAIN_TEMPLATE
from tpuflow.data.text.tokenizer import USUAL_MASKS
from tpuflow.data.text.tokenizer_files import CONFIG_FILE, GENERATION_FILE, TOKENIZER_FILE
from tpuflow.models import catalogue, hub_mapping
from tpuflow.models.spec import ModelSpec
from tpuflow.runs.published_files import POOLINGS

_USUAL_TOKENS = {"pad_token": ("[PAD]", "<pad>"), "mask_token": USUAL_MASKS}


def write_companions(spec: ModelSpec, tokenizer: str, target: str) -> dict[str, Any]:
    """`tokenizer` is a folder. Return the special tokens, for the model's config."""
    if not spec.preprocessing.row.tokenizer:
        write_json(target, hub_mapping.PREPROCESSOR, _image_processor(spec))
        return {}
    storage.copy_folder(tokenizer, target, lambda path: path != GENERATION_FILE)
    special = _write_tokenizer(spec, target)
    if spec.options.get("embedded_length") and spec.task == "masked":
        _write_pooling(spec, target)
    if not catalogue.task_entry(spec.task).generates:
        return special
    ends = ChatTokenizer.in_folder(tokenizer).end_tokens(spec.preprocessing)
    special["eos_token_id"] = ends if len(ends) > 1 else ends[0]
    if "start_token" in spec.options:
        special["decoder_start_token_id"] = spec.options["start_token"]
    generation = {name: token for name, token in special.items() if token is not None}
    generation |= spec.preprocessing.generation | {"eos_token_id": special["eos_token_id"]}
    generation.pop("_from_model_config", None)
    write_json(target, GENERATION_FILE, generation)
    return special


def write_json(folder: str, name: str, content: Any) -> None:
    storage.write(storage.join(folder, name), json.dumps(content, indent=1).encode())


def _write_tokenizer(spec: ModelSpec, folder: str) -> dict[str, Any]:
    named = json.loads(storage.read(storage.join(folder, CONFIG_FILE)))
    inner = tokenizers.Tokenizer.from_buffer(storage.read(storage.join(folder, TOKENIZER_FILE)))
    if spec.preprocessing.has_chats and not named.get("chat_template"):
        named["chat_template"] = PLAIN_TEMPLATE
    if spec.name != "decoder":  # whose first publishers left these to their tokenizers' classes
        for kind, usual in _USUAL_TOKENS.items():
            known = (token for token in usual if inner.token_to_id(token) is not None)
            named[kind] = named.get(kind) or next(known, None)
        named["pad_token"] = named["pad_token"] or named["eos_token"]
        column = spec.preprocessing.row.inputs[TEXT]
        is_cut = column.kind == "sentence"  # so that the export reads as much as the model did
        named["model_max_length"] = column.shape[-1] if is_cut else spec.options.get("max_length")
        named["truncation_side"] = "left" if column.cuts_left else "right"
    if int(str(spec.options.get("text_kinds", 0))) > 1:
        named["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    write_json(folder, CONFIG_FILE, named)
    return {
        f"{kind}_id": inner.token_to_id(named[kind]) if named.get(kind) else None
        for kind in ("bos_token", "eos_token", "pad_token")
    }


def _write_pooling(spec: ModelSpec, folder: str) -> None:
    """As sentence-transformers has it."""
    options = spec.options
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate(paths.items())
    ]
    write_json(folder, "modules.json", modules if options["normalize"] else modules[:2])
    modes = {f"pooling_mode_{it}": name == options["pooling"] for it, name in POOLINGS.items()}
    write_json(
        folder, "1_Pooling/config.json", {"word_embedding_dimension": options["width"], **modes}
    )
    length = min(int(str(options[name])) for name in ("embedded_length", "max_length"))
    write_json(folder, "sentence_bert_config.json", {"max_seq_length": length})


def _image_processor(spec: ModelSpec) -> dict[str, Any]:
    [column], config = spec.preprocessing.row.inputs.values(), spec.make_config()
    (height, width, _), how = column.shape, column.framing or Framing()
    described = {
        "image_processor_type": "ViTImageProcessor",
        "do_convert_rgb": config.channels == 3,
        "size": {"height": height, "width": width},
        "resample": how.resample,
        "image_mean": (config.pixel_mean * config.channels)[: config.channels],
        "image_std": (config.pixel_deviation * config.channels)[: config.channels],
    }
    if how.share == 1 and not how.keeps_aspect:
        return described
    side = int(width / how.share + 1e-6)
    return described | {
        "image_processor_type": "BitImageProcessor",
        "do_center_crop": True,
        "crop_size": described["size"],
        "size": {"shortest_edge": side} if how.keeps_aspect else {"height": side, "width": side},
    }

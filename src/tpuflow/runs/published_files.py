"""The files beside a published model's config that change what it gives."""

from collections.abc import Mapping
from typing import Any

from tpuflow.config import locations
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.json_file import read_list, read_object
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import fingerprint
from tpuflow.core.schema import Framing
from tpuflow.models.generation_config import GENERATION_KEYS

POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_BILINEAR, _BICUBIC = 2, 3
_ENDLESS = 2**20  # tokens


def generation_of(key: str, folder: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """As in `transformers`, config.json counts where there is no generation_config.json."""
    given = read_object(key, storage.join(folder, "generation_config.json"))
    chosen = given or {name: config[name] for name in GENERATION_KEYS if name in config}
    chosen = {"eos_token_id": config.get("eos_token_id")} | chosen
    return {name: value for name, value in chosen.items() if value is not None}


def dtype_of(config: Mapping[str, Any]) -> str:
    return str(config.get("dtype") or config.get("torch_dtype") or "")


def weights_folder(layout: Layout, location: str) -> str:
    """Those of the Hub are copied into storage. A folder is read where it lies."""
    is_remote = location.startswith(locations.HUB)
    return layout.imported(fingerprint(location)) if is_remote else location


def pooling_of(key: str, folder: str) -> dict[str, Any]:
    """Return the options that stand for the modules of a sentence-transformers model."""
    modules = read_list(key, storage.join(folder, "modules.json"))
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if kinds in ([], ["Transformer"]):
        return {}
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        return {"unpooled": f"its modules.json lists {', '.join(kinds):.200}"}
    pooling = read_object(key, storage.join(folder, str(modules[1].get("path")), "config.json"))
    named = pooling.get("pooling_mode") or [
        POOLINGS.get(name := flag.removeprefix("pooling_mode_"), name)
        for flag, is_on in pooling.items()
        if flag.startswith("pooling_mode_") and is_on
    ]
    modes = [named] if isinstance(named, str) else named
    reading = read_object(key, storage.join(folder, "sentence_bert_config.json"))
    tokenizing = read_object(key, storage.join(folder, "tokenizer_config.json"))
    using = read_object(key, storage.join(folder, "config_sentence_transformers.json"))
    unknown = {
        f"its pooling is {modes!s:.100}": len(modes) != 1 or modes[0] not in POOLINGS.values(),
        "its config_sentence_transformers.json has a default prompt": has_prompt(key, folder),
        "its config_sentence_transformers.json sets truncate_dim": using.get("truncate_dim"),
        "its sentence_bert_config.json sets do_lower_case": (
            reading.get("do_lower_case") and not tokenizing.get("do_lower_case")
        ),
    }
    if why := next((why for why, holds in unknown.items() if holds), ""):
        return {"unpooled": why}
    length = length_of(key, folder) or _ENDLESS
    return {"pooling": modes[0], "normalize": len(kinds) == 3, "embedded_length": length}


def length_of(key: str, folder: str) -> int:
    """The tokens at which a text is cut, or 0."""
    reading = read_object(key, storage.join(folder, "sentence_bert_config.json"))
    tokenizing = read_object(key, storage.join(folder, "tokenizer_config.json"))
    length = reading.get("max_seq_length") or tokenizing.get("model_max_length")
    return int(length) if isinstance(length, int | float) and 0 < length < _ENDLESS else 0


def has_prompt(key: str, folder: str) -> bool:
    using = read_object(key, storage.join(folder, "config_sentence_transformers.json"))
    return bool((using.get("prompts") or {}).get(using.get("default_prompt_name")))


def framing_of(key: str, given: Mapping[str, Any], side: int) -> Framing | None:
    """`given` is a preprocessor_config.json, and `side` that of the model's square."""
    if not given:
        return None
    kind = str(given.get("image_processor_type") or given.get("feature_extractor_type"))
    size, crop = (
        given.get("size", side),
        given.get("crop_size") if given.get("do_center_crop") else None,
    )
    sides = {length for length in (size.values() if isinstance(size, dict) else [size]) if length}
    wrong = {
        "do_resize": given.get("do_resize") is False,
        "do_rescale": given.get("do_rescale") is False,
        "rescale_factor": abs(given.get("rescale_factor", 1 / 255) * 255 - 1) > 1e-6,
        "size": len(sides) != 1,
        "crop_size": isinstance(crop, dict) and len(set(filter(None, crop.values()))) != 1,
        "do_pad": given.get("do_pad"),
        "do_flip_channel_order": given.get("do_flip_channel_order"),
    }
    if name := next((name for name, holds in wrong.items() if holds), ""):
        raise InputError(
            f"{key}: its preprocessor_config.json sets {name} to {given[name]!s:.100}, which is "
            "not implemented. Choose a model without it."
        )
    resized = sides.pop()
    if kind.startswith("ConvNext") or "crop_pct" in given:  # which squeezes large images
        share = (given.get("crop_pct") or 0.875) if resized < 384 else 1
        resample = given.get("resample", _BICUBIC)
        return Framing(share=share, keeps_aspect=resized < 384, resample=resample)
    crop = next(filter(None, crop.values())) if isinstance(crop, dict) else crop
    by_shorter = (
        "shortest_edge" in size if isinstance(size, dict) else kind.startswith(("Bit", "CLIP"))
    )
    if (by_shorter and not crop) or (crop or 0) > resized:
        raise InputError(
            f"{key}: the size and crop_size of its preprocessor_config.json give no square from "
            "within the image. Choose another model."
        )
    resample = given.get("resample", _BILINEAR)
    return Framing(share=(crop or resized) / resized, keeps_aspect=by_shorter, resample=resample)

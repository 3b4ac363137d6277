"""`resnet` in Hugging Face's terms."""

import re
from collections.abc import Mapping
from typing import Any

from tpuflow.core.schema import Schema
from tpuflow.models import hub_mapping
from tpuflow.models.resnet.model import ResnetConfig

FAMILIES = ("resnet",)
UNUSED = r"classifier\..*|.*num_batches_tracked"
COPIES: dict[str, str] = {}
_OPTIONS = {
    "stem": ("embedding_size", 64),
    "widths": ("hidden_sizes", [256, 512, 1024, 2048]),
    "depths": ("depths", [3, 4, 6, 3]),
    "channels": ("num_channels", 3),
}
_ONLY = {
    "hidden_act": ("relu",),
    "layer_type": ("basic", "bottleneck"),
    "downsample_in_first_stage": (False,),
    "downsample_in_bottleneck": (False,),
}
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def options_of(config: Mapping[str, Any]) -> dict[str, Any]:
    hub_mapping.check_only("resnet", config, _ONLY)
    size = config.get(hub_mapping.PREPROCESSOR, {}).get("size", 224)
    options = hub_mapping.renamed(config, _OPTIONS) | hub_mapping.pixel_options(config, *_IMAGENET)
    options |= {"bottleneck": config.get("layer_type") != "basic", "stem_shrinks": True}
    options["image_size"] = max(filter(None, size.values())) if isinstance(size, dict) else size
    return hub_mapping.checked(ResnetConfig, options)


def config_of(config: ResnetConfig, row: Schema, task: str) -> dict[str, Any]:
    if not config.stem_shrinks:
        raise hub_mapping.no_form("the stem for small images", "train with stem_shrinks: true")
    return hub_mapping.keyed(config, _OPTIONS) | {
        "model_type": "resnet",
        "architectures": ["ResNetForImageClassification"],
        "layer_type": "bottleneck" if config.bottleneck else "basic",
    }


def full_name(config: ResnetConfig, tensor: str) -> str:
    return tensor if tensor.startswith("classifier.") else f"resnet.{tensor}"


def bare_name(tensor: str) -> str:
    return tensor.removeprefix("resnet.")


def tensor_names(config: ResnetConfig, weight: str) -> str:
    module, _, leaf = weight.rpartition(".")
    module = re.sub(r"^stages\.(\d+)", r"encoder.stages.\1.layers", module)
    module = module.replace("stem", "embedder.embedder").replace("head", "classifier.1")
    return f"{module}.{hub_mapping.LEAVES[leaf]}"

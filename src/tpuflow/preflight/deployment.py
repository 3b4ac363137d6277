"""What can be found wrong with a deployment before there is a model, and without a platform."""

import math
import re
from typing import Any

from tpuflow.config import hardware, targets, vertex
from tpuflow.config.deploy_settings import DeploySettings
from tpuflow.config.hardware import Accelerator
from tpuflow.config.settings import Settings
from tpuflow.core import user_code
from tpuflow.core.errors import InputError
from tpuflow.core.schema import TEXT, Column, Schema
from tpuflow.data.processors import processor_for
from tpuflow.data.processors.contract import Processor
from tpuflow.models import catalogue
from tpuflow.runs.artifacts import Pretrained

VLLM_TPUS = ("v5e", "v6e", "tpu7x")
VLLM_MEMORY_SHARE = 0.9  # of a device, which vLLM takes by default
VLLM_WORKING_BYTES = 2 * 2**30  # an estimate of a device's activations and compiled programs
LENGTH_STEP = 1024
GENERATES = "it generates text"
_OF_VLLM = ("accelerator", "vllm_image", "vllm_args")
_GOOGLE_REGISTRY = r"([a-z0-9-]+-docker\.pkg\.dev|([a-z]+\.)?gcr\.io)/"
_ELSEWHERE = "Remove deploy.to, and use the predict pipeline or `tpuflow export`."


def check_given(settings: Settings) -> None:
    deploy = settings.deploy
    if deploy.to == "vertex":
        if not settings.vertex.model_id:
            raise InputError("deploy.to: vertex deploys from the registry. Set vertex.model_id.")
        vertex.serving_machine(deploy.cpus or 1, deploy.memory_gb or 1)
    if deploy.accelerator:
        chips_of(deploy)
    name, task = settings.model.name, settings.task
    if deploy.to and name in catalogue.MODELS and not user_code.is_reference(task):
        check_server(settings, name, catalogue.task_for(name, task))


def check_place(settings: Settings, target: str = "") -> None:
    """Whether the server can reach its model and its image, and a step the server's platform."""
    if not (to := settings.deploy.to):
        return
    if (to, target) == ("kserve", "vertex"):
        raise InputError("deploy.to: a step on Vertex cannot reach a cluster. Use vertex.")
    platform = targets.offering("kubeflow" if to == "kserve" else to)
    platform.check_place(settings, "storage", settings.storage)
    if to == "vertex" and settings.vertex.serving_image:
        return
    if not settings.image:
        raise InputError("image: is needed to deploy. Name one, and build it with `tpuflow image`.")
    if to == "vertex" and not is_in_google_registry(settings.image):
        raise InputError("image: Vertex serves only images in Artifact Registry. Push it there.")


def is_in_google_registry(image: str) -> bool:
    return bool(re.match(_GOOGLE_REGISTRY, image))


def serving_fault(settings: Settings, model: str, task: str) -> str:
    """Say why `tpuflow serve` would refuse the model, if so."""
    processor, output = processor_for(model, task), settings.predict.output
    if catalogue.task_entry(task).generates and output == "auto":
        return GENERATES
    if processor.packs and output == "score":
        return "it scores documents"
    return f"it reads {processor.name}" if type(processor).online is Processor.online else ""


def check_server(settings: Settings, model: str, task: str) -> bool:
    """Refuse a model that nothing would serve, and return whether vLLM does."""
    deploy = settings.deploy
    is_own_server = deploy.to == "vertex" and settings.vertex.serving_image
    fault = "" if is_own_server else serving_fault(settings, model, task)
    if fault and fault != GENERATES:
        raise InputError(f"deploy.to: no server takes this model, because {fault}. {_ELSEWHERE}")
    if not fault:
        if given := next((key for key in _OF_VLLM if getattr(deploy, key)), ""):
            raise InputError(f"deploy.{given}: is for vLLM, which does not serve this. Remove it.")
        return False
    if model != "decoder":
        raise InputError(f"deploy.to: vLLM serves only a decoder, and not {model}. {_ELSEWHERE}")
    if deploy.to == "vertex":
        raise InputError(
            "deploy.to: a language model is deployed to kserve. Use that, or name a server of "
            "your own in vertex.serving_image."
        )
    if settings.predict.quantize != "none":
        raise InputError("predict.quantize: vLLM would ignore it. Remove it, or deploy.to.")
    if not deploy.accelerator or not deploy.vllm_image:
        raise InputError(
            "deploy.accelerator and deploy.vllm_image: are needed to serve a language model. Name "
            "chips such as l4-1, and a release of vllm/vllm-openai or for a TPU of vllm/vllm-tpu."
        )
    return True


def check_trained(settings: Settings, pretrained: Pretrained | None) -> None:
    """For the model that a run is about to train."""
    if not settings.deploy.to or not check_server(settings, settings.model.name, settings.task):
        return
    from tpuflow.models.contracts import Signature
    from tpuflow.models.spec import model_config

    # A vocabulary that the tokenizer has yet to decide counts as the smallest.
    text = {TEXT: Column(kind="tokens", shape=(3, 2), vocabulary=1)}
    config = model_config(settings.model, pretrained.options if pretrained else None)
    config = config.fit(Signature(text, 1))
    try:
        described = catalogue.hub_terms("decoder").config_of(
            config.model_copy(update=_without_lora(config)), Schema(inputs=text), "language"
        )
    except InputError as error:
        cause = str(error).partition(": ")[2]
        raise InputError(f"deploy.to: vLLM needs a Hugging Face export, and {cause}") from None
    context_length(settings.deploy, described)


def _without_lora(config: Any) -> dict[str, Any]:
    fields = type(config).model_fields
    return {name: it.default for name, it in fields.items() if name.startswith("lora_")}


def chips_of(deploy: DeploySettings) -> Accelerator:
    try:
        chips = hardware.accelerator(deploy.accelerator)
    except InputError as error:
        raise InputError(f"deploy.{error}") from None
    is_known = chips.platform == "gpu" or chips.chip.name in VLLM_TPUS
    if not is_known or chips.hosts > 1:
        raise InputError(
            f"deploy.accelerator: vLLM is not deployed on {chips.name}. Name one host of GPUs or "
            f"of {', '.join(VLLM_TPUS)}, such as l4-1 or v6e-4."
        )
    return chips


def context_length(deploy: DeploySettings, config: dict[str, Any]) -> int:
    """The longest sequence whose KV cache has room beside the weights. With more, vLLM stops.

    `config` is the export's config.json.
    """
    chips, longest = chips_of(deploy), config["max_position_embeddings"]
    width, depth, size = config["hidden_size"], config["num_hidden_layers"], config["head_dim"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    ways = chips.devices
    if heads % ways or max(kv_heads, ways) % min(kv_heads, ways):
        raise InputError(
            f"deploy.accelerator: vLLM cannot split {heads} heads and {kv_heads} KV heads over the "
            f"{ways} devices of {chips.name}. Choose a number that divides both."
        )
    layer = width * (2 * size * (heads + kv_heads) + 3 * config["intermediate_size"])
    tables = width * config["vocab_size"] * (1 if config["tie_word_embeddings"] else 2)
    weight_bytes = 2 * (depth * layer + tables)  # vLLM serves float32 weights in 16 bits too
    room = VLLM_MEMORY_SHARE * chips.bytes_per_device - VLLM_WORKING_BYTES - weight_bytes / ways
    token_bytes = 2 * 2 * depth * size * math.ceil(kv_heads / ways)
    length = min(longest, int(room / token_bytes) // LENGTH_STEP * LENGTH_STEP)
    if length > 0:
        return length
    if any(it.partition("=")[0] in ("--quantization", "-q") for it in deploy.vllm_args):
        return min(longest, LENGTH_STEP)  # since the weights' size is then unknown
    raise InputError(
        f"deploy.accelerator: {weight_bytes / 2**30:,.1f} GiB of weights leave no room for a KV "
        f"cache on {chips.name}. Choose more or larger chips."
    )

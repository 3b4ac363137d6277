"""A decoder's Hugging Face export, and the command with which vLLM serves it."""

import json

from tpuflow.config.settings import Settings
from tpuflow.core import progress, storage
from tpuflow.launch.deployment.server import PORT, as_text, service_name
from tpuflow.preflight.deployment import chips_of, context_length
from tpuflow.runs.registry import (
    HUB_FOLDER,
    TOKENIZER_FOLDER,
    ModelManifest,
    open_model,
)

_CONFIG = "config.json"


def exported(uri: str) -> str:
    """Return the folder of a version's export, which is made once. Its config is written last."""
    if not storage.is_file(storage.join(folder := storage.join(uri, HUB_FOLDER), _CONFIG)):
        from tpuflow.checkpoints.hub_export import write_hub_model  # which imports JAX
        from tpuflow.checkpoints.pretrained.finding import published_dtype

        progress.note(f"Exporting the model for vLLM, to {folder}")
        dtype = published_dtype(uri, ModelManifest.of(uri))
        dtype = dtype if dtype in ("float16", "bfloat16") else "float32"
        write_hub_model(open_model(uri), storage.join(uri, TOKENIZER_FOLDER), folder, dtype)
    return folder


def vllm_command(settings: Settings, version: str, export: str, path: str) -> list[str]:
    """`path` is where the container finds the export."""
    deploy, predict = settings.deploy, settings.predict
    config = json.loads(storage.read(storage.join(export, _CONFIG)))
    published = json.loads(storage.read(storage.join(export, "generation_config.json")))
    # As in the predict pipeline, which of a model's own defaults takes only the penalty.
    sampling = {
        "temperature": predict.temperature,
        "top_p": predict.top_p,
        "top_k": predict.top_k,
        "repetition_penalty": predict.repetition_penalty or published.get("repetition_penalty"),
    }
    options = {
        "--host": "0.0.0.0",
        "--port": PORT,
        "--tensor-parallel-size": chips_of(deploy).devices,
        "--max-model-len": context_length(deploy, config),
        "--generation-config": "vllm",
        "--override-generation-config": json.dumps(
            {key: value for key, value in sampling.items() if value is not None}
        ),
    }
    # vLLM answers to either name, and gives the first in its replies.
    names = ["--served-model-name", version, service_name(settings)]
    words = (str(word) for option in options.items() for word in option)
    return as_text(["vllm", "serve", path, *names, *words, *deploy.vllm_args])

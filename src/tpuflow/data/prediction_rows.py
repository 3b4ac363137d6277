"""What a model is asked for, and so in what form it reads the rows to predict."""

from tpuflow.config.settings import PredictSettings
from tpuflow.core.manifests import fingerprint
from tpuflow.core.schema import TEXT, TOKEN_LISTS, Schema
from tpuflow.data.processors import processor_named
from tpuflow.models.catalogue import task_entry
from tpuflow.models.spec import ModelSpec

# The settings that change what a model says of a row.
ANSWERING = {
    "output",
    "top_k",
    "quantize",
    "max_new_tokens",
    "temperature",
    "top_p",
    "seed",
    "stop",
    "samples",
    "logprobs",
    "repetition_penalty",
    "json_schema",
}


def row_to_predict(predict: PredictSettings, spec: ModelSpec) -> Schema:
    return processor_named(spec.processor).row_to_predict(predict, spec)


def are_prompts(row: Schema) -> bool:
    return bool(row.tokenizer) and row.inputs[TEXT].kind in TOKEN_LISTS


def generates(predict: PredictSettings, spec: ModelSpec, row: Schema) -> bool:
    return are_prompts(row) and predict.output != "embedding" and task_entry(spec.task).generates


def question(predict: PredictSettings) -> str:
    """Without their defaults, so that a ledger goes on in a version that has more settings."""
    return fingerprint(predict.model_dump(include=ANSWERING, exclude_defaults=True))

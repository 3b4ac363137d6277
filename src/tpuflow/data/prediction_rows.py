"""What a model is asked for, and so in what form it reads the rows to predict."""

from tpuflow.config.settings import PredictSettings
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import fingerprint
from tpuflow.core.schema import IDS, TEXT, TOKEN_LISTS, Schema
from tpuflow.models.catalogue import task_entry
from tpuflow.models.generation_config import check_generation
from tpuflow.models.spec import ModelSpec

MAX_PROMPT = 2**15  # for a model that states no limit of its own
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
}


def row_to_predict(predict: PredictSettings, spec: ModelSpec) -> Schema:
    row, kind = spec.preprocessing.row, spec.form.asks
    if not kind or predict.output == "score":
        return row
    if kind == "ids":  # the user alone
        user = {"shape": (1,), "names": row.inputs[IDS].names[:1]}
        return Schema(inputs={IDS: row.inputs[IDS].model_copy(update=user)})
    room = limit = int(str(spec.options.get("max_length") or MAX_PROMPT))
    goes_on = kind == "prompt" and predict.output != "embedding"
    if goes_on and (room := limit - predict.max_new_tokens) < 1:
        raise InputError(
            f"predict.max_new_tokens: the model is made for {limit:,} in all. Lower it."
        )
    if task_entry(spec.task).generates and predict.output != "embedding":
        check_generation(spec.preprocessing.generation, spec.preprocessing.is_published)
    if why := spec.options.get("unpooled"):
        raise InputError(f"predict.source: the model's embeddings are not implemented, for {why}.")
    cut = int(str(spec.options.get("embedded_length") or 0))
    asked = {"kind": kind, "shape": (min(room, cut or room),), "is_cut": bool(cut)}
    asked["heals"] = goes_on and spec.preprocessing.heals_prompts
    return Schema(inputs={TEXT: row.inputs[TEXT].model_copy(update=asked)})


def are_prompts(row: Schema) -> bool:
    return bool(row.tokenizer) and row.inputs[TEXT].kind in TOKEN_LISTS


def question(predict: PredictSettings) -> str:
    """Without their defaults, so that a ledger goes on in a version that has more settings."""
    return fingerprint(predict.model_dump(include=ANSWERING, exclude_defaults=True))

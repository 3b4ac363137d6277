"""Checks the settings that steer generation against the model, and reads the JSON schema."""

import json

from tpuflow.config import locations
from tpuflow.config.settings import PredictSettings, Settings
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.json_file import read_object
from tpuflow.core.layout import Layout
from tpuflow.data.text.grammar import schema_fault, tokenizer_fault
from tpuflow.data.text.tokenizer_files import TOKENIZER_FILE
from tpuflow.models.catalogue import task_entry
from tpuflow.preflight.checks import exists

_KEY = "predict.json_schema"
_OF_TEXT = ("samples", "logprobs", "repetition_penalty", "json_schema")


def settled(settings: Settings, tokenizer: str, has_source: bool) -> Settings:
    """The run then holds the schema itself, so that a changed file is another question."""
    predict, plain = settings.predict, PredictSettings()
    asked = [name for name in _OF_TEXT if getattr(predict, name) != getattr(plain, name)]
    if predict.format == "openai":
        asked.append("format")
        if not has_source:
            raise InputError("predict.format: openai needs prompts in predict.source. Name some.")
    if asked and (predict.output != "auto" or not task_entry(settings.task).generates):
        raise InputError(f"predict.{asked[0]}: is for generating text, and none is. Remove it.")
    if predict.samples > 1 and not predict.temperature:
        raise InputError(
            "predict.samples: would all be the same. Set predict.temperature above 0, or remove it."
        )
    if not (schema := predict.json_schema):
        return settings
    if path := locations.schema_path(schema):
        if not exists(_KEY, path) or not (found := read_object(_KEY, path)):
            raise InputError(f"{_KEY}: there is no schema in {path}. Correct the path.")
        schema = json.dumps(found)
    content = storage.read(Layout(settings.storage).tokenizer(tokenizer, TOKENIZER_FILE))
    if fault := schema_fault(schema) or tokenizer_fault(content):
        raise InputError(f"{_KEY}: answers cannot be held to it: {fault}. Change or remove it.")
    return settings.model_copy(
        update={"predict": predict.model_copy(update={"json_schema": schema})}
    )

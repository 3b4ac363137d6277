"""The row that each form of text has."""

from tpuflow.components.prepare.sources.contract import Request
from tpuflow.components.prepare.text.tokenizer import Tokenizer
from tpuflow.core.schema import PLACES, TARGET, TEXT, Column, Schema
from tpuflow.models import catalogue

DEFAULT_TARGET_LENGTH = 128


def row_for(request: Request) -> Schema:
    tokenizer, form = Tokenizer(request.layout, request.tokenizer), request.form
    length = request.data.length or form.length
    if form == catalogue.DOCUMENTS:
        return Schema(inputs={TEXT: tokenizer.column("tokens", 3, length)})
    if form == catalogue.PASSAGES:
        return Schema(inputs={TEXT: tokenizer.maskable_column(length)})
    if form == catalogue.PAIRS:
        written = request.data.target_length or min(length, DEFAULT_TARGET_LENGTH)
        lengths = {TEXT: length, TARGET: written}
        return Schema(
            inputs={n: tokenizer.column("sequences", 2, size) for n, size in lengths.items()}
        )
    places = (
        {PLACES: Column(kind="places", shape=(length, 3))} if form == catalogue.STRUCTURES else {}
    )
    return Schema(inputs={TEXT: tokenizer.column("sentence", 2, length), **places})

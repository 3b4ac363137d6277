"""A text, or a pair of texts, in each row of a table."""

from collections.abc import Sequence

import numpy as np

from tpuflow.core.columns import from_numpy
from tpuflow.core.errors import InputError
from tpuflow.core.schema import TEXT, Column, Schema
from tpuflow.data.sources.contract import Request
from tpuflow.data.table import choice
from tpuflow.data.table.cells import Cells
from tpuflow.data.table.forms import Encoded, Encoder
from tpuflow.data.table.survey import FREE_TEXT, Survey
from tpuflow.data.text.layouts import needs, row_for
from tpuflow.data.text.tokenizer import Tokenizer

USUAL_NAMES = ("text", "sentence", "content", "review", "sequence")
WHOLE_SHARE = 0.995


def choose(request: Request, survey: Survey) -> tuple[Schema, dict[str, str]]:
    try:
        label = choice.label_column(request.data.label, list(survey.columns))
    except InputError as error:
        raise InputError(
            f"{error} To learn from text with no labels, set task to masked."
        ) from None
    names = [choice.known_column("data.input", name, survey.columns) for name in request.data.input]
    if len(names) > 2 or (names and request.data.text):
        raise InputError("data.input: name a pair of texts there, or one text in data.text.")
    names = names or [choice.text_column(request, survey, USUAL_NAMES, "the text")]
    if label in names:
        raise InputError(f"data.label: {label!r} is the text itself. Name another column.")
    left_out = choice.others(request, survey, (*names, label), "beside a text")
    profiles, is_named = survey.columns, request.data.input or request.data.text
    prose = [n for n in left_out if profiles[n].is_prose and profiles[n].unfit == FREE_TEXT]
    if prose and not is_named and names != ["sequence"]:  # whose description is no part of it
        raise InputError(
            f"data.input: both {names[0]} and {prose[0]} hold text. To read the pair, set it to "
            f"[{names[0]}, {prose[0]}]. To read one, name that in data.text."
        )
    column = row_for(request).inputs[TEXT].model_copy(update={"names": tuple(names)})
    return Schema(inputs={TEXT: column}, label=label), left_out


def encoder(request: Request, column: Column) -> Encoder:
    tokenizer = Tokenizer(request.layout, column.tokenizer)

    def encode(sources: Sequence[Cells]) -> Encoded:
        texts = list(zip(*(cells.text.fill_null("").to_pylist() for cells in sources), strict=True))
        errors = {
            at: f"it has no {column.names[0]}"
            for at, sentence in enumerate(texts)
            if not any(sentence)
        }
        rows, lengths = tokenizer.sentences(texts, column.shape[1])
        # Every row is as long as the longest, so a rare one is cut rather than slow all down.
        usual = int(np.quantile(lengths, WHOLE_SHARE, method="higher")) if len(rows) else 0
        return Encoded(from_numpy(rows, column), errors, facts=needs(TEXT, usual))

    return encode

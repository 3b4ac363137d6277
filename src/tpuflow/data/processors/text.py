"""A text, or a pair of texts, in each row of a table."""

from collections.abc import Sequence

import numpy as np

from tpuflow.config.locations import BYTES
from tpuflow.config.settings import DataSettings
from tpuflow.core.columns import from_numpy
from tpuflow.core.errors import InputError
from tpuflow.core.schema import TEXT, Column, Schema
from tpuflow.data import formats
from tpuflow.data.processors.contract import ROW_FORMATS, Declared
from tpuflow.data.processors.tabular import Tabular
from tpuflow.data.sources.contract import Request
from tpuflow.data.table import choice
from tpuflow.data.table.cells import Cells
from tpuflow.data.table.encoding import ColumnEncoder, Encoded
from tpuflow.data.table.survey import FREE_TEXT, Survey
from tpuflow.data.text.lengths import length_for, needs
from tpuflow.data.text.tokenizer import Tokenizer

USUAL_NAMES = ("text", "sentence", "content", "review", "sequence")
WHOLE_SHARE = 0.995


class Text(Tabular):
    settings, tokenizer, length, longest = ("text", "tokenizer", "length"), BYTES, 128, 2048
    file_formats = (*ROW_FORMATS, formats.FASTA)

    def row(self, request: Request) -> Schema:
        tokenizer = Tokenizer(request.layout, request.tokenizer)
        return Schema(inputs={TEXT: tokenizer.column("sentence", 2, length_for(request))})

    def with_declared(self, data: DataSettings, declared: Declared) -> DataSettings:
        texts = tuple(name for name in declared.inputs if name in declared.texts)
        if not (data.text or data.input) and len(texts) in (1, 2):
            data = data.model_copy(update={"input": texts})
        return super().with_declared(data, declared)

    def choose(self, request: Request, survey: Survey) -> tuple[Schema, dict[str, str]]:
        try:
            label = choice.label_of(request, survey)
        except InputError as error:
            raise InputError(
                f"{error} To learn from text with no labels, set task to masked."
            ) from None
        names = [
            choice.known_column("data.input", name, survey.columns) for name in request.data.input
        ]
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
                f"data.input: both {names[0]} and {prose[0]} hold text. To read the pair, set it "
                f"to [{names[0]}, {prose[0]}]. To read one, name that in data.text."
            )
        column = self.row(request).inputs[TEXT].model_copy(update={"names": tuple(names)})
        return Schema(inputs={TEXT: column}, label=label), left_out

    def column_encoder(self, request: Request, column: Column) -> ColumnEncoder:
        tokenizer = Tokenizer(request.layout, column.tokenizer)

        def encode(sources: Sequence[Cells]) -> Encoded:
            texts = list(
                zip(*(cells.text.fill_null("").to_pylist() for cells in sources), strict=True)
            )
            errors = {
                at: f"it has no {column.names[0]}"
                for at, sentence in enumerate(texts)
                if not any(sentence)
            }
            rows, lengths = tokenizer.sentences(texts, column.shape[1], column.cuts_left)
            # Every row is as long as the longest, so a rare one is cut rather than slow all down.
            usual = int(np.quantile(lengths, WHOLE_SHARE, method="higher")) if len(rows) else 0
            return Encoded(from_numpy(rows, column), errors, facts=needs(TEXT, usual))

        return encode

"""Files of text, as documents to pack, or as prompts and passages to predict from."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa

from tpuflow.components.prepare import formats, stretches
from tpuflow.components.prepare.file_splits import by_split
from tpuflow.components.prepare.formats.contract import BadRow, Opened
from tpuflow.components.prepare.listing import Listed
from tpuflow.components.prepare.sources.contract import Contents, Part, Request, Row, Rows
from tpuflow.components.prepare.splits import SplitRule, split_rule
from tpuflow.components.prepare.stretches import Stretch
from tpuflow.components.prepare.table.kept import kept_schema
from tpuflow.components.prepare.table.survey import survey
from tpuflow.components.prepare.text.documents import Document, document_of
from tpuflow.components.prepare.text.layouts import row_for
from tpuflow.components.prepare.text.passages import passages
from tpuflow.components.prepare.text.prompts import prompt_rows
from tpuflow.components.prepare.text.rows import packed_rows
from tpuflow.components.prepare.text.tokenizer import Tokenizer
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import fingerprint
from tpuflow.core.schema import TEXT, TOKEN_LISTS, Schema

HOPELESS_ROWS = 1000


def contents(request: Request, files: Sequence[Listed], wanted: Schema | None) -> Contents:
    data, splits = request.data, by_split(request, files)
    request.refuse_unused("is for tables, and text is read as it stands", "missing")
    divided = [
        (split, part)
        for split, found in splits.items()
        for part in stretches.divide(request, split, found)
    ]
    row = wanted or row_for(request)
    are_prompts, kept = row.inputs[TEXT].kind in TOKEN_LISTS, pa.schema([])
    if are_prompts and request.kept and divided:
        kept = kept_schema(request, survey(request, [s for _, part in divided for s in part]))
    if not request.predicting:
        _refuse_if_hopeless(request, [part[0] for _, part in divided[:: len(divided) // 3 + 1]])
    how = data.text, data.label, data.id, request.reading
    parts = [
        Part(
            fingerprint([stretch.identity for stretch in part], how),
            split,
            sum(stretch.size for stretch in part),
            functools.partial(_prompts, request, part, row, kept)
            if are_prompts
            else functools.partial(_packed, request, part, row, split_rule(split, splits, data)),
        )
        for split, part in divided
    ]
    return Contents(row, parts, files=sum(map(len, splits.values())), kept=kept)


def _refuse_if_hopeless(request: Request, sample: list[Stretch]) -> None:
    """So that a wrong field name does not take a whole corpus to show."""
    starts = (stretches.read(request, s, functools.partial(_documents, request, s)) for s in sample)
    errors = []
    for found in (found for start in starts for found in itertools.islice(start, HOPELESS_ROWS)):
        if isinstance(found, Document):
            return
        errors.append(f"{found.id}: {found.error}")
    if len(errors) >= HOPELESS_ROWS:
        raise InputError(
            f"{request.key}: none of the first {HOPELESS_ROWS:,} rows can be used. Mend the files "
            f"or the settings.\n  {errors[0]}"
        )


def _packed(request: Request, part: list[Stretch], row: Schema, rule: SplitRule) -> Iterator[Row]:
    documents = (
        found
        for stretch in part
        for found in stretches.read(
            request, stretch, functools.partial(_documents, request, stretch)
        )
    )
    return packed_rows(documents, rule, Tokenizer(request.layout, row.tokenizer), row)


def _documents(request: Request, stretch: Stretch, opened: Opened) -> Iterator[Document | Row]:
    if stretches.format_name(request, stretch, opened) == formats.PLAIN:
        yield from passages(opened, stretch.name)
        return
    for batch in stretches.batches(request, stretch, opened):
        for at, record in enumerate(batch.records()):
            place = f"{stretch.name}:{batch.first + at}"
            try:
                if at in batch.errors:
                    raise BadRow(batch.errors[at])
                yield document_of(record, place, request.data)
            except BadRow as error:
                yield Row(place, None, error=str(error))


def _prompts(
    request: Request, part: list[Stretch], row: Schema, kept: pa.Schema
) -> Iterator[Rows | Row]:
    tokenizer = Tokenizer(request.layout, row.tokenizer)

    def rows(stretch: Stretch, opened: Opened) -> Iterator[Rows]:
        for batch in stretches.batches(request, stretch, opened):
            yield prompt_rows(batch, stretch.name, request.data, tokenizer, row.inputs[TEXT], kept)

    for stretch in part:
        yield from stretches.read(request, stretch, functools.partial(rows, stretch))

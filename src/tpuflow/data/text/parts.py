"""From records of any source to documents to pack, or to prompts and passages to predict from."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import pyarrow as pa

from tpuflow.config.locations import BYTES
from tpuflow.core.errors import InputError
from tpuflow.core.schema import TEXT, TOKEN_LISTS, Schema
from tpuflow.data.formats.contract import BadRow, plain_name
from tpuflow.data.sources.contract import (
    Contents,
    Divided,
    Facts,
    InputSplit,
    Records,
    Request,
    Row,
    Rows,
    count_files,
    parts_of,
)
from tpuflow.data.table.kept import kept_schema
from tpuflow.data.table.roles import NONE, Roles, roles_of, told_by
from tpuflow.data.table.survey import survey
from tpuflow.data.text.chat_tokenizer import ChatTokenizer
from tpuflow.data.text.documents import Document, Unlearnt, document_of
from tpuflow.data.text.messages import fields_of
from tpuflow.data.text.passages import passages
from tpuflow.data.text.prompts import prompt_rows
from tpuflow.data.text.records import records_of

HOPELESS_ROWS = 1000
_OF_TABLES = ("input", "categories")


def contents(request: Request, divided: Divided, row: Schema) -> Contents:
    data = request.data
    request.refuse_unused("is for tables, and text is read as it stands", "missing", *_OF_TABLES)
    request.refuse_roles("is for tables and images. Call the field sample_weight.", "weight")
    named = [name for name in map(plain_name, (data.group, data.time)) if name not in ("", NONE)]
    roles = roles_of(request, named, not {"validation", "test"} <= divided.keys())
    every = [part for parts in divided.values() for part in parts]
    are_prompts, kept = row.inputs[TEXT].kind in TOKEN_LISTS, pa.schema([])
    if are_prompts and request.kept and every:
        kept = kept_schema(request, survey(request, [s for part in every for s in part]))
    sample = [part[0] for part in every[:: len(every) // 3 + 1]]
    first = None if request.predicting else _first_document(request, roles, sample)
    how = data.text, data.label, data.id, data.ignore, data.turns, request.reading, roles
    if are_prompts:
        parts = parts_of(divided, how, functools.partial(_prompts, request, row, kept))
    else:
        is_native = request.tokenizer != BYTES and bool(first and first.text)  # chats need Jinja
        parts = parts_of(
            divided, how, functools.partial(_read, request, roles), "all cores" if is_native else ""
        )
    return Contents(
        row,
        parts,
        files=count_files(divided),
        kept=kept,
        key_kind="group" if roles.group else "name",
        group=roles.group,
        time=roles.time,
    )


def _first_document(request: Request, roles: Roles, sample: list[InputSplit]) -> Document | None:
    """A wrong field name is refused here, so that it does not take a whole corpus to show."""
    starts = (_read(request, roles, [input_split]) for input_split in sample)
    errors = []
    for found in (found for start in starts for found in itertools.islice(start, HOPELESS_ROWS)):
        if isinstance(found, Document):
            return found
        errors += [f"{found.id}: {found.error}"] if found.error else []
    if len(errors) >= HOPELESS_ROWS:
        raise InputError(
            f"{request.key}: none of the first {HOPELESS_ROWS:,} rows can be used. Mend the files "
            f"or the settings.\n  {errors[0]}"
        )
    return None


def _read(request: Request, roles: Roles, part: list[InputSplit]) -> Iterator[Document | Row]:
    for input_split in part:
        reader = functools.partial(_documents, request, roles, input_split)
        yield from input_split.read(request, reader)


def _documents(
    request: Request, roles: Roles, input_split: InputSplit, records: Records
) -> Iterator[Document | Row]:
    if records.plain_text:
        why = f"names a field, and {input_split.name} is plain text. Remove it."
        request.refuse_roles(why, "group", "time", "id")
        yield from passages(records.plain_text, input_split.name)
        return
    for batch in records.batches:
        found, errors, facts = records_of(batch), dict(batch.errors), Facts()
        fields = list(map(fields_of, found)) if roles.columns else []
        told = list(told_by(roles, fields, errors, facts))
        if facts:
            yield Row("", None, facts=facts, only_tells=True)
        for at, record in enumerate(found):
            place = f"{input_split.name}:{batch.first + at}"
            try:
                if at in errors:
                    raise BadRow(errors[at])
                document = document_of(record, place, request.data)
            except Unlearnt:
                yield Row(place, None, is_unlearnt=True)
            except BadRow as error:
                yield Row(place, None, error=str(error))
            else:
                if told:
                    (group, time, _), key = told[at], document.key
                    key = key._replace(key=group or key.key, time=time)
                    document = dataclasses.replace(document, key=key)
                yield document


def _prompts(
    request: Request, row: Schema, kept: pa.Schema, part: list[InputSplit]
) -> Iterator[Rows | Row]:
    tokenizer = ChatTokenizer(request.layout, row.tokenizer)

    def rows(input_split: InputSplit, records: Records) -> Iterator[Rows]:
        for batch in records.batches:
            yield prompt_rows(
                batch, input_split.name, request.data, tokenizer, row.inputs[TEXT], kept
            )

    for input_split in part:
        yield from input_split.read(request, functools.partial(rows, input_split))

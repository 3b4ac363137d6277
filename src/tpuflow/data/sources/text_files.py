"""Files of text, as documents to pack, or as prompts and passages to predict from."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa

from tpuflow.config.locations import BYTES
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import fingerprint
from tpuflow.core.schema import TEXT, TOKEN_LISTS, Schema
from tpuflow.data import file_parts, formats
from tpuflow.data.file_parts import FileSplit
from tpuflow.data.file_splits import by_split
from tpuflow.data.formats.contract import BadRow, Opened, plain_name
from tpuflow.data.sources.contract import Contents, Facts, Part, Request, Row, Rows
from tpuflow.data.table.kept import kept_schema
from tpuflow.data.table.roles import NONE, Roles, roles_of, told_by
from tpuflow.data.table.survey import survey
from tpuflow.data.text.documents import Document, Unlearnt, document_of
from tpuflow.data.text.layouts import row_for
from tpuflow.data.text.messages import fields_of
from tpuflow.data.text.passages import passages
from tpuflow.data.text.prompts import prompt_rows
from tpuflow.data.text.tokenizer import Tokenizer
from tpuflow.runs.listing import Listed

HOPELESS_ROWS = 1000
_OF_TABLES = ("input", "categories")


def contents(request: Request, files: Sequence[Listed], wanted: Schema | None) -> Contents:
    data, splits = request.data, by_split(request, files)
    request.refuse_unused("is for tables, and text is read as it stands", "missing", *_OF_TABLES)
    request.refuse_roles("is for tables and images. To weigh texts, repeat them.", "weight")
    named = [name for name in map(plain_name, (data.group, data.time)) if name not in ("", NONE)]
    roles = roles_of(request, named, not {"validation", "test"} <= splits.keys())
    divided = [
        (split, part)
        for split, found in splits.items()
        for part in file_parts.divide(request, split, found)
    ]
    row = wanted or row_for(request)
    are_prompts, kept = row.inputs[TEXT].kind in TOKEN_LISTS, pa.schema([])
    if are_prompts and request.kept and divided:
        kept = kept_schema(request, survey(request, [s for _, part in divided for s in part]))
    if not request.predicting:
        _refuse_if_hopeless(
            request, roles, [part[0] for _, part in divided[:: len(divided) // 3 + 1]]
        )
    how = data.text, data.label, data.id, data.ignore, request.reading, roles
    parts = [
        Part(
            fingerprint([file_split.identity for file_split in part], how),
            split,
            sum(file_split.size for file_split in part),
            functools.partial(_prompts, request, part, row, kept)
            if are_prompts
            else functools.partial(_read, request, roles, part),
            is_native=request.tokenizer != BYTES and not are_prompts,
        )
        for split, part in divided
    ]
    return Contents(
        row,
        parts,
        files=sum(map(len, splits.values())),
        kept=kept,
        key_kind="group" if roles.group else "name",
        group=roles.group,
        time=roles.time,
    )


def _refuse_if_hopeless(request: Request, roles: Roles, sample: list[FileSplit]) -> None:
    """So that a wrong field name does not take a whole corpus to show."""
    starts = (_read(request, roles, [file_split]) for file_split in sample)
    errors = []
    for found in (found for start in starts for found in itertools.islice(start, HOPELESS_ROWS)):
        if isinstance(found, Document):
            return
        errors += [f"{found.id}: {found.error}"] if found.error else []
    if len(errors) >= HOPELESS_ROWS:
        raise InputError(
            f"{request.key}: none of the first {HOPELESS_ROWS:,} rows can be used. Mend the files "
            f"or the settings.\n  {errors[0]}"
        )


def _read(request: Request, roles: Roles, part: list[FileSplit]) -> Iterator[Document | Row]:
    for file_split in part:
        reader = functools.partial(_documents, request, roles, file_split)
        yield from file_parts.read(request, file_split, reader)


def _documents(
    request: Request, roles: Roles, file_split: FileSplit, opened: Opened
) -> Iterator[Document | Row]:
    if file_parts.format_name(request, file_split, opened) == formats.PLAIN:
        why = f"names a field, and {file_split.name} is plain text. Remove it."
        request.refuse_roles(why, "group", "time", "id")
        yield from passages(opened, file_split.name)
        return
    for batch in file_parts.batches(request, file_split, opened):
        records, errors, facts = batch.records(), dict(batch.errors), Facts()
        fields = list(map(fields_of, records)) if roles.columns else []
        told = list(told_by(roles, fields, errors, facts))
        if facts:
            yield Row("", None, facts=facts, only_tells=True)
        for at, record in enumerate(records):
            place = f"{file_split.name}:{batch.first + at}"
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
    request: Request, part: list[FileSplit], row: Schema, kept: pa.Schema
) -> Iterator[Rows | Row]:
    tokenizer = Tokenizer(request.layout, row.tokenizer)

    def rows(file_split: FileSplit, opened: Opened) -> Iterator[Rows]:
        for batch in file_parts.batches(request, file_split, opened):
            yield prompt_rows(
                batch, file_split.name, request.data, tokenizer, row.inputs[TEXT], kept
            )

    for file_split in part:
        yield from file_parts.read(request, file_split, functools.partial(rows, file_split))

"""From a table's records, of any source, to the parts that give its rows."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tpuflow.core.errors import InputError
from tpuflow.core.schema import Schema, TableSchema
from tpuflow.data import images
from tpuflow.data.formats.contract import plain_name
from tpuflow.data.sources.contract import (
    EMPTY,
    Contents,
    Divided,
    InputSplit,
    Records,
    Request,
    Row,
    Rows,
    count_files,
    join_facts,
    parts_of,
)
from tpuflow.data.splitting.keys import KeyKind
from tpuflow.data.table import choice, dates, tags
from tpuflow.data.table.encoding import RowEncoder
from tpuflow.data.table.fitting import with_marks
from tpuflow.data.table.kept import kept_schema
from tpuflow.data.table.key_columns import key_columns
from tpuflow.data.table.roles import Roles, roles_of
from tpuflow.data.table.survey import DATES, NOT_IN_EVERY_FILE, Survey, survey

if TYPE_CHECKING:
    from tpuflow.data.processors.tabular import Tabular

DECODED_BYTES = 2**25  # at once: images and padded tokens are far larger than they are in a file
_EMPTY = "It is empty, or has only a header."
_NO_HEADER = "If the header is missing, as it seems, name the columns in data.columns."


def contents(
    request: Request, processor: "Tabular", divided: Divided, wanted: Schema | None
) -> Contents:
    divided = dict(divided)
    if wanted and not any(divided.values()):
        return Contents(wanted, (), table=request.table)
    main = divided.get("train") or [part for parts in divided.values() for part in parts]
    surveyed = survey(request, [input_split for part in main for input_split in part])
    if not surveyed.columns and not request.allows_none:
        hint = f" {_NO_HEADER}" * ("columns are called" in surveyed.problem)
        said = f"no row of {request.location} can be read. {surveyed.problem or _EMPTY}{hint}"
        raise InputError(f"{request.key}: {said}".strip())
    try:
        cuts = not {"validation", "test"} <= divided.keys()
        roles = roles_of(request, surveyed.columns, cuts, processor.usual_times)
        row, left_out = (wanted, {}) if wanted else _choose(request, processor, surveyed, roles)
        encoder = row_encoder(request, processor, surveyed, row, roles)
        for key in (key for key in ("group", "time") if getattr(roles, key) == row.label != ""):
            raise InputError(f"data.{key}: {row.label!r} is the label. Name another column.")
    except InputError:
        _refuse_if_headerless(request, surveyed)
        raise
    warnings = [
        f"{name} is not in every file, so it is not learnt from. Was it renamed?"
        for name, why in left_out.items()
        if why == NOT_IN_EVERY_FILE
    ]
    for split in (
        {"validation", "test"} & divided.keys() if encoder.label and request.has_labels else ()
    ):
        columns = survey(
            request, [input_split for part in divided[split] for input_split in part]
        ).columns
        is_unlabelled = encoder.label not in columns or columns[encoder.label].unfit == "empty"
        if is_unlabelled and columns.keys() & set(encoder.needed):
            if getattr(request.data.splits, split):
                raise InputError(f"data.splits.{split}: its rows have no {encoder.label}.")
            names = ", ".join(sorted({each.name for part in divided[split] for each in part})[:3])
            warnings.append(f"{names} has no {encoder.label}, so it is left out as unlabelled")
            del divided[split]
    how = request.reading, encoder.key(surveyed.has_records), request.learns_numbers
    read = functools.partial(_read, request, processor, encoder)
    parts = parts_of(
        divided, how, read, "one core" if row.is_plain and not surveyed.has_records else ""
    )
    return Contents(
        row,
        parts,
        files=count_files(divided),
        kept=encoder.kept,
        left_out=left_out,
        table=encoder.table,
        warnings=warnings + _of_ids(request, surveyed),
        key_kind=_key_kind(request, processor, roles),
        numbers_repeats=_key_kind(request, processor, roles) == "cells"
        and not request.predicting
        and not set(encoder.compared) <= set(encoder.keyed),
        compared=encoder.compared,
        group=roles.group,
        time=roles.time,
        weight=roles.weight,
    )


def _key_kind(request: Request, processor: "Tabular", roles: Roles) -> KeyKind:
    if roles.group:
        return "group"
    return processor.key_kind or ("name" if request.data.id else "cells")


def _choose(
    request: Request, processor: "Tabular", surveyed: Survey, roles: Roles
) -> tuple[Schema, dict[str, str]]:
    """A column with a role is an input only if `data.input` says so, or as an id or a date."""
    data, reasons = request.data, {name: f"data.{key}" for key, name in roles._asdict().items()}
    hidden = roles.columns - {*map(plain_name, (data.label, *data.input)), *choice.USUAL_LABELS}
    if processor.learns_dates and roles.time and surveyed.columns[roles.time].unfit == DATES:
        hidden -= {roles.time}  # for its weekday and season
    labels = [choice.known_column("data.label", name, surveyed.columns) for name in request.labels]
    for name in set(labels) & set(map(plain_name, data.input)):
        raise InputError(f"data.input: {name!r} is a label. Leave it out.")
    ignored = data.model_copy(update={"ignore": (*data.ignore, *sorted(hidden), *labels[1:])})
    request = dataclasses.replace(request, data=ignored)
    row, left_out = processor.choose(request, surveyed)
    read = {name for column in row.inputs.values() for name in column.sources}
    row = row.model_copy(update={"labels": request.labels})
    return row, left_out | {name: reasons[name] for name in sorted(hidden - read)}


def row_encoder(
    request: Request, processor: "Tabular", surveyed: Survey, row: Schema, roles: Roles
) -> RowEncoder:
    data, columns = request.data, list(surveyed.columns)
    label, has_label = data.label or row.label, bool(row.label) or processor.needs_label
    labels = request.labels if data.label else row.labels
    needs_label = request.has_labels and not request.predicting
    if has_label and needs_label:
        label = choice.label_column(label, columns)
        for name in labels:
            choice.known_column("data.label", name, columns)
        tags.check_separators((request.facts or {}).get(tags.FACTS, {}))
    if data.id and not request.predicting:
        choice.known_column("data.id", data.id, columns)
    if data.columns and surveyed.is_typed and not request.predicting:
        raise InputError("data.columns: names those of a CSV file, and there is none. Remove it.")
    facts = join_facts(join_facts({}, surveyed.facts), request.facts or {})
    table = request.table or TableSchema(
        columns={name: profile.read_as for name, profile in surveyed.columns.items()},
        is_typed=surveyed.is_typed,
    )
    sources = processor.sources(request, surveyed, row)
    compared = tuple(sorted({name for names in sources.values() for name in names}))
    is_keyed = not request.predicting and _key_kind(request, processor, roles) == "cells"
    unkeyed = [roles.weight, *map(plain_name, labels)]
    encoder = RowEncoder(
        row=row,
        table=table,
        sources=sources,
        label=plain_name(label or choice.USUAL_LABELS[0]) if has_label else "",
        labels=labels,
        id=plain_name(data.id),
        kept=kept_schema(request, surveyed),
        learns_numbers=request.learns_numbers,
        separator=request.separator if request.learns_tags else None,
        needs_label=needs_label,
        predicting=request.predicting,
        depth=images.depth_for(request, facts),
        roles=roles,
        keyed=tuple(key_columns(request, surveyed, label, unkeyed)) if is_keyed else (),
        compared=request.like.compared if request.like else compared,
    )
    used = [n for n in encoder.numeric if n not in encoder.label_columns or not request.predicting]
    used += [roles.weight] if roles.weight else []
    numeric = {name for name, profile in surveyed.columns.items() if profile.kind == "numbers"}
    numeric -= {*encoder.read, encoder.id, *map(plain_name, data.categories)} - set(used)
    columns_read = with_marks(request, table, facts, numeric, used)
    columns_read |= {
        n: dates.with_order(request.key, n, columns_read, facts) for n in encoder.dated
    }
    fitted: dict[str, Any] = {"columns": columns_read, "pixels": encoder.depth.spans}
    found = table.model_copy(
        update=fitted | ({} if data.missing is None else {"missing": data.missing})
    )
    return dataclasses.replace(encoder, table=found)


def _of_ids(request: Request, surveyed: Survey) -> list[str]:
    if not (name := request.data.id) or plain_name(name) in surveyed.columns:
        return []
    return [f"data.id: there is no column {name!r}, so rows are named by their file and place"]


def _refuse_if_headerless(request: Request, surveyed: Survey) -> None:
    names = [name for name in surveyed.columns if name not in request.partitions]
    are_numbers = [bool(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", name)) for name in names]
    # A header may be 0, 1, 2, as pandas writes it.
    is_count = names[:2] == ["0", "1"] and names[2:3] in ([], ["2"])
    if not surveyed.is_typed and not is_count and sum(are_numbers) >= max(1, len(names) / 3):
        first = ", ".join(names[:8])
        raise InputError(f"{request.key}: the first row is {first:.200}. {_NO_HEADER}") from None


def _read(
    request: Request, processor: "Tabular", encoder: RowEncoder, part: list[InputSplit]
) -> Iterator[Rows | Row]:
    encode = processor.encoder(request, encoder.row)
    at_once = DECODED_BYTES // encoder.row.row_bytes or 1

    def rows(name: str, records: Records) -> Iterator[Rows]:
        for batch in records.batches:
            yield from (encoder.rows(piece, name, encode) for piece in batch.pieces(at_once))

    for input_split in part:
        found = input_split.read(request, functools.partial(rows, input_split.name))
        yield next(found, Row("", None, only_tells=True, facts={EMPTY: {input_split.name: ""}}))
        yield from found

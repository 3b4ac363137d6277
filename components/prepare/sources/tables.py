"""Files of rows, each with its inputs and its label."""

import functools
from collections.abc import Iterator, Sequence

from tpuflow.components.prepare import stretches
from tpuflow.components.prepare.file_splits import by_split
from tpuflow.components.prepare.formats.contract import Opened, plain_name
from tpuflow.components.prepare.listing import Listed
from tpuflow.components.prepare.sources.contract import Contents, Part, Request, Row, Rows
from tpuflow.components.prepare.stretches import Stretch
from tpuflow.components.prepare.table import choice
from tpuflow.components.prepare.table.forms import table_form
from tpuflow.components.prepare.table.kept import kept_schema
from tpuflow.components.prepare.table.rows import PLAIN_KINDS, Reading, prepared_rows
from tpuflow.components.prepare.table.survey import survey
from tpuflow.core import progress
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import fingerprint
from tpuflow.core.schema import Schema
from tpuflow.models.catalogue import INTERACTIONS

DECODED_BYTES = 2**25  # of images at once: a batch is sized by their files, which are far smaller


def contents(request: Request, files: Sequence[Listed], wanted: Schema | None) -> Contents:
    splits = by_split(request, files)
    divided = {split: stretches.divide(request, split, found) for split, found in splits.items()}
    if wanted and not any(divided.values()):
        return Contents(wanted, ())
    main = divided.get("train") or [part for parts in divided.values() for part in parts]
    surveyed, data = survey(request, [stretch for part in main for stretch in part]), request.data
    if not surveyed.columns and not request.allows_none:
        raise InputError(
            f"{request.key}: no row of {request.location} can be read. {surveyed.problem}".strip()
        )
    row, left_out = (wanted, {}) if wanted else table_form(request).choose(request, surveyed)
    label, columns = data.label or row.label, list(surveyed.columns)
    has_label = bool(row.label) or request.form != INTERACTIONS
    if has_label and not request.predicting:
        label = choice.label_column(label, columns)
    if data.id and not request.predicting:
        choice.known_column("data.id", data.id, columns)
    elif data.id and plain_name(data.id) not in columns:
        progress.note(f"There is no column {data.id!r}, so rows are named by their file and place")
    reading = Reading(
        row=row,
        sources=choice.sources_of(request, surveyed, row),
        label=plain_name(label or choice.USUAL_LABELS[0]) if has_label else "",
        id=plain_name(data.id),
        kept=kept_schema(request, surveyed),
        learns_numbers=request.learns_numbers,
        predicting=request.predicting,
    )
    how = [data.encoding, reading.sources, reading.label, reading.id, reading.learns_numbers]
    parts = [
        Part(
            fingerprint([stretch.identity for stretch in part], how),
            split,
            sum(stretch.size for stretch in part),
            functools.partial(_read, request, part, reading),
        )
        for split, parts in divided.items()
        for part in parts
    ]
    used = sum(map(len, splits.values()))
    return Contents(row, parts, files=used, kept=reading.kept, left_out=left_out)


def _read(request: Request, part: list[Stretch], reading: Reading) -> Iterator[Rows | Row]:
    special = {n: c for n, c in reading.row.inputs.items() if c.kind not in PLAIN_KINDS}
    encoders = {name: table_form(request).encoder(request, c) for name, c in special.items()}
    pixels = sum(c.row_bytes for c in reading.row.inputs.values() if c.kind == "image")

    def rows(stretch: Stretch, opened: Opened) -> Iterator[Rows]:
        for batch in stretches.batches(request, stretch, opened):
            for piece in batch.pieces(DECODED_BYTES // pixels or 1) if pixels else [batch]:
                yield prepared_rows(piece, stretch.name, reading, encoders)

    for stretch in part:
        yield from stretches.read(request, stretch, functools.partial(rows, stretch))

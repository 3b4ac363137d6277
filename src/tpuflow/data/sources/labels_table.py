"""A table beside images that gives each one's label, as `file,label`."""

import collections
import dataclasses
import functools
import math
import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tpuflow.core.errors import InputError
from tpuflow.core.schema import ColumnSchema, TableSchema
from tpuflow.data import file_parts, formats, images
from tpuflow.data.file_parts import FileSplit
from tpuflow.data.formats.contract import Opened, plain_name
from tpuflow.data.sources.contract import Facts, Request, Row
from tpuflow.data.splitting.names import usual_split
from tpuflow.data.table import choice, decimals, tags
from tpuflow.data.table.cells import Cells, cells_of
from tpuflow.data.table.encoding import joined
from tpuflow.data.table.roles import Roles, rejecting, roles_of, told_in
from tpuflow.runs import listing
from tpuflow.runs.listing import Listed

MAX_TABLES = 16  # more are annotations of single images, or the data itself
SPLIT = "split"
_SEVERAL = ""  # in place of a path, for a name that more than one image has


class Labelled(NamedTuple):
    label: str | None
    split: str = ""  # empty where the table does not tell
    id: str = ""
    group: int = 0  # its hash
    time: float = math.nan
    weight: float = 1
    kept: tuple[tuple[str, str | None], ...] = ()  # its other cells, by column


class Labels(NamedTuple):
    by_path: dict[str, Labelled]
    rejected: list[Row]
    tables: int
    roles: Roles
    unread: tuple[str, ...]  # its other columns
    columns: tuple[str, ...]  # all of them
    carried: tuple[str, ...]  # those that predictions carry, unless the settings name some


def find_labels(
    request: Request, others: Sequence[Listed], pictures: Sequence[Listed]
) -> Labels | None:
    """Read the tables in which a column names the images, if there are any."""
    labels = _labels(request, others, pictures, facts := Facts())
    if not labels or not labels.roles.time:
        return labels
    # All dates together tell whether they start with the day.
    return _labels(dataclasses.replace(request, facts=facts), others, pictures, Facts())


def _labels(
    request: Request, others: Sequence[Listed], pictures: Sequence[Listed], facts: Facts
) -> Labels | None:
    kinds = (formats.DELIMITED, formats.JSON, "parquet", formats.WORKBOOK)
    tables = [
        f for f in others if formats.format_name(f.path) in kinds and "submission" not in f.path
    ]
    if not 0 < len(tables) <= MAX_TABLES:
        return None
    paths, by_path = _spellings(pictures), dict[str, Labelled]()
    rejected, used, roles = list[Row](), 0, dict[Roles, list[str]]()
    columns = dict[str, bool]()  # whether each is carried
    for table in tables:
        file_split = FileSplit(table, table.size)
        reader = functools.partial(_rows, request, file_split, paths, roles, columns, facts)
        rows = list(file_parts.read(request, file_split, reader))
        if all(isinstance(row, Row) and row.lost_bytes for row in rows) and not request.data.label:
            continue
        used += bool(rows)
        for row in rows:
            if isinstance(row, Row):
                rejected.append(row)
            elif by_path.setdefault(row[1], row[2])[:2] != row[2][:2]:
                why = f"an earlier row gives {listing.as_text(row[1])} another label or split"
                rejected.append(Row(row[0], None, error=why))
    if len(roles) > 1:
        raise InputError("data.weight: only some tables of labels have weights. Set it to none.")
    found, unread = roles.popitem() if roles else (Roles(), [])
    if not request.predicting:
        tags.check_separators(facts.get(tags.FACTS, {}))
    carried = tuple(name for name, is_carried in columns.items() if is_carried)
    return (
        Labels(by_path, rejected, used, found, (*unread,), (*columns,), carried) if used else None
    )


def _spellings(pictures: Sequence[Listed]) -> dict[str, str]:
    """A table may leave out an image's first folders, and its suffix."""
    paths: dict[str, str] = {}
    for file in pictures:
        names = _plain(listing.as_text(file.path)).split("/")
        for tail in ("/".join(names[start:]) for start in range(len(names))):
            for spelling in (tail, posixpath.splitext(tail)[0]):
                paths[spelling] = _SEVERAL if spelling in paths else file.path
    return paths | {_plain(listing.as_text(file.path)): file.path for file in pictures}


def _plain(name: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/").casefold())


def _rows(
    request: Request,
    file_split: FileSplit,
    paths: dict[str, str],
    found_roles: dict[Roles, list[str]],
    found_columns: dict[str, bool],
    shown: Facts,
    opened: Opened,
) -> Iterator[tuple[str, str, Labelled] | Row]:
    """Yield each row's place, image and label. Nothing, where the table is about other things."""
    beside, stem = (
        posixpath.dirname(file_split.name),
        posixpath.basename(file_split.name).split(".")[0],
    )

    def image(name: str | None) -> str | None:
        names = _plain(name or "").split("/")
        tried = [_plain(posixpath.join(beside, *folder, *names)) for folder in ((), (stem,))]
        if (
            found := next((paths[s] for s in (*tried, "/".join(names)) if s in paths), None)
        ) is not None:
            return found
        tails = ("/".join(names[start:]) for start in range(1, len(names)))
        # A longer name, as from another machine, must end in an image's whole path.
        return next(
            (paths[t] for t in tails if t in paths and _plain(paths[t]).startswith(t)), None
        )

    column = ""
    for batch in file_parts.batches(request, file_split, opened):
        cells = collections.defaultdict[str, Cells](functools.partial(Cells, pa.nulls(len(batch))))
        cells |= cells_of(
            batch, TableSchema(missing=request.data.missing, is_typed=not batch.separator)
        )
        if not column:
            # Different images, so that labels such as 0 and 1 are not taken for 0.png and 1.png.
            hits = {n: set(map(image, c.text.to_pylist())) - {None} for n, c in cells.items()}
            column = max(
                hits, key=lambda n: (len(hits[n]), "." in str(cells[n].text[0])), default=""
            )
            if not column or not _names_images(cells[column], len(hits[column])):
                return
            roles, named = roles_of(request, list(cells)), plain_name(request.data.id)
            others = [name for name in cells if name not in (column, named, *roles.columns)]
            if not (names := _label_columns(request, others)) and not request.predicting:
                return
            labels = list(map(plain_name, names))
            found_roles[roles] = [name for name in others if name not in (*labels, SPLIT)]
            found_columns |= {
                name: name not in (column, named, *labels) and not name.startswith("unnamed:")
                for name in cells
            }
            asked = set(map(plain_name, request.carried))
            kept = [n for n in cells if n in asked or (found_columns[n] and not request.kept)]
            if named and not request.predicting:
                choice.known_column("data.id", named, cells)
            marks = [_mark(request, file_split, name) for name in labels * request.learns_numbers]
        errors = dict(batch.errors)
        given = {name: cells[plain_name(name)] for name in names}
        said_by_row = _labels_in(request, given, marks, errors, shown) if names else []
        passed = {name: cells[name].text.to_pylist() for name in kept}
        ids = cells[named].text.fill_null("").to_pylist()
        told = told_in(roles, cells, len(batch), errors, shown)
        rows = zip(cells[column].text.to_pylist(), cells[SPLIT].text.to_pylist(), told, strict=True)
        for at, (name, split, more) in enumerate(rows):
            place, path = f"{file_split.name}:{batch.first + at}", image(name)
            why = f"{'no' if path is None else 'more than one'} image is called {name!r:.80}"
            if path and at not in errors:
                split = _split(split, place) or usual_split(file_split.name)
                others_of_row = tuple((key, values[at]) for key, values in passed.items())
                said = said_by_row[at] if names else None
                yield place, path, Labelled(said, split, ids[at], *more, others_of_row)
            else:
                yield Row(place, None, error=errors.get(at, why))


def _labels_in(
    request: Request,
    columns: dict[str, Cells],
    marks: list[str],
    errors: dict[int, str],
    facts: Facts,
) -> list[str | None]:
    if request.learns_tags:
        reject, shown = (
            rejecting({} if request.predicting else errors),
            facts.setdefault(tags.FACTS, {}),
        )
        return tags.tags_in(columns, request.separator, reject, shown).to_pylist()
    if not request.learns_numbers:
        return next(iter(columns.values())).classes.to_pylist()
    targets = []
    for (name, cells), mark in zip(columns.items(), marks, strict=True):
        read = Cells(cells.values, ColumnSchema(decimal=mark))
        is_given = cells.classes.is_valid().to_numpy(False)
        if not request.predicting:
            rejecting(errors)(
                read.words & is_given, cells, f"its {name} is {{}}, which is no number"
            )
        targets.append(np.where(is_given, read.numbers, np.nan))
    return joined(targets).to_pylist()


def _mark(request: Request, file_split: FileSplit, label: str) -> str:
    """All of the column decides what a label such as 1,125 means."""

    def each(opened: Opened) -> Iterator[dict[str, str]]:
        for batch in file_parts.batches(request, file_split, opened):
            yield cells_of(batch).get(label, Cells(pa.nulls(0))).facts(batch.separator)

    found = (
        facts for facts in file_parts.read(request, file_split, each) if isinstance(facts, dict)
    )
    shown = {fact: cell for facts in found for fact, cell in facts.items()}
    mark, doubt = decimals.decide(label, shown, [], ColumnSchema())
    if doubt:
        raise InputError(f"{file_split.name}: {doubt}")
    return mark


def _names_images(column: Cells, found: int) -> bool:
    names = set(column.text.drop_null().to_pylist())
    return found > (0 if any(map(images.has_suffix, names)) else len(column.text) / 2)


def _label_columns(request: Request, columns: list[str]) -> list[str]:
    others = [name for name in columns if name != SPLIT and not name.startswith("unnamed:")]
    if not request.data.label:
        others = [name for name in others if name not in map(plain_name, request.carried)]
    if not others or (len(others) == 1 and not request.data.label):
        return others
    try:
        found = [
            choice.label_column(name, others) for name in request.labels or [request.data.label]
        ]
    except InputError:
        if request.predicting:
            return []
        raise
    return list(request.labels) or found


def _split(named: str | None, place: str) -> str:
    if named and not usual_split(named):
        raise InputError(f"{place}: its split is {named!r:.40}. Write train, validation or test.")
    return usual_split(named or "")

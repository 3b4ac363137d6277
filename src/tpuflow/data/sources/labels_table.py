"""A table beside images that gives each one's label, as `file,label`."""

import collections
import dataclasses
import functools
import math
import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from tpuflow.core.errors import InputError
from tpuflow.core.schema import ColumnSchema, TableSchema
from tpuflow.data import file_parts, formats, images
from tpuflow.data.file_parts import FileSplit
from tpuflow.data.formats.contract import Opened, plain_name
from tpuflow.data.sources.contract import Facts, Request, Row
from tpuflow.data.splitting.names import usual_split
from tpuflow.data.table import choice, decimals
from tpuflow.data.table.cells import Cells, cells_of
from tpuflow.data.table.roles import Roles, roles_of, told_in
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


class Labels(NamedTuple):
    by_path: dict[str, Labelled]
    rejected: list[Row]
    tables: int
    roles: Roles
    unread: tuple[str, ...]  # its other columns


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
    kinds = (formats.DELIMITED, "json_rows", "parquet")
    tables = [
        f for f in others if formats.format_name(f.path) in kinds and "submission" not in f.path
    ]
    if not 0 < len(tables) <= MAX_TABLES:
        return None
    paths, by_path = _spellings(pictures), dict[str, Labelled]()
    rejected, used, roles = list[Row](), 0, dict[Roles, list[str]]()
    for table in tables:
        file_split = FileSplit(table, table.size)
        reader = functools.partial(_rows, request, file_split, paths, roles, facts)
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
    return Labels(by_path, rejected, used, found, tuple(unread)) if used else None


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
    of_times: Facts,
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

    column = label = ""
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
            if not (label := _label(request, others)):
                return
            found_roles[roles] = [name for name in others if name not in (label, SPLIT)]
            if named and not request.predicting:
                choice.known_column("data.id", named, cells)
            facts = _facts_of(request, file_split, label) if request.learns_numbers else {}
        labels = cells[label].classes.to_pylist()
        if request.learns_numbers:
            mark, doubt = decimals.decide(label, facts, [], ColumnSchema())
            if doubt:
                raise InputError(f"{file_split.name}: {doubt}")
            numbers = Cells(cells[label].values, ColumnSchema(decimal=mark)).numbers
            labels = [
                repr(n) if n == n and said else None
                for n, said in zip(numbers.tolist(), labels, strict=True)
            ]
        errors = dict(batch.errors)
        ids = cells[named].text.fill_null("").to_pylist()
        told = told_in(roles, cells, len(batch), errors, of_times)
        rows = zip(
            cells[column].text.to_pylist(), labels, cells[SPLIT].text.to_pylist(), told, strict=True
        )
        for at, (name, said, split, more) in enumerate(rows):
            place, path = f"{file_split.name}:{batch.first + at}", image(name)
            why = f"{'no' if path is None else 'more than one'} image is called {name!r:.80}"
            if path and at not in errors:
                split = _split(split, place) or usual_split(file_split.name)
                yield place, path, Labelled(said, split, ids[at], *more)
            else:
                yield Row(place, None, error=errors.get(at, why))


def _facts_of(request: Request, file_split: FileSplit, label: str) -> dict[str, str]:
    """All of the column decides what a label such as 1,125 means."""

    def each(opened: Opened) -> Iterator[dict[str, str]]:
        for batch in file_parts.batches(request, file_split, opened):
            yield cells_of(batch).get(label, Cells(pa.nulls(0))).facts(batch.separator)

    found = (
        facts for facts in file_parts.read(request, file_split, each) if isinstance(facts, dict)
    )
    return {fact: cell for facts in found for fact, cell in facts.items()}


def _names_images(column: Cells, found: int) -> bool:
    names = set(column.text.drop_null().to_pylist())
    return found > (0 if any(map(images.has_suffix, names)) else len(column.text) / 2)


def _label(request: Request, columns: list[str]) -> str:
    others = [name for name in columns if name != SPLIT and not name.startswith("unnamed:")]
    if not others or (len(others) == 1 and not request.data.label):
        return "".join(others)
    try:
        return choice.label_column(request.data.label, others)
    except InputError:
        if request.predicting:
            return ""
        raise


def _split(named: str | None, place: str) -> str:
    if named and not usual_split(named):
        raise InputError(f"{place}: its split is {named!r:.40}. Write train, validation or test.")
    return usual_split(named or "")

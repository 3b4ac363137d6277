"""What a format must offer: a file's rows in batches, and places where a large file can be cut."""

import collections
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

MAX_ROW_SIZE = 2**24  # characters, where it is text
MAX_RECORD_BYTES = 2**28
MAX_COLUMNS, MAX_RARE_FIELDS, MAX_NESTING = 20_000, 1000, 64
BATCH_ROWS, BATCH_BYTES = 8192, 2**22


class BadFile(Exception):
    """Says why the rest of a file cannot be read, and what to do."""


class BadRow(Exception):
    """Says why one row cannot be used."""


class ByteRange(NamedTuple):
    """Some whole rows of a file."""

    start: int  # in bytes, or in the format's own units
    stop: int
    first: int  # the number of the first row
    digest: str = ""  # of these rows, where they can be told apart from the rest of the file


@dataclass(frozen=True)
class Opened:
    file: Any  # binary, and still compressed
    encoding: str = ""  # of text that is not Unicode
    cut: ByteRange | None = None
    columns: tuple[tuple[str, ...], ...] = ()  # the names that a file without a header may have
    sheet: str = ""  # of a workbook
    may_lack_sheet: bool = False  # if it has only one, as rows to predict may

    @property
    def first(self) -> int:
        return self.cut.first if self.cut else 1


@dataclass(frozen=True)
class Batch:
    """Consecutive rows, by column or by record, as the format gives them."""

    first: int
    content: Mapping[str, pa.Array] | list[Any]
    errors: Mapping[int, str] = field(default_factory=dict)  # by the row's place in the batch
    separator: str = ""  # of a CSV file's cells, which hints at what 1,234 means

    def __len__(self) -> int:
        rows = self.content
        return len(rows if isinstance(rows, list) else next(iter(rows.values()), ()))

    @property
    def has_header(self) -> bool:
        """Else a row may leave out what it does not know."""
        return not isinstance(self.content, list)

    def pieces(self, size: int) -> Iterator["Batch"]:
        for start in range(0, len(self), size):
            rows, span = self.content, slice(start, start + size)
            piece = rows[span] if isinstance(rows, list) else {n: c[span] for n, c in rows.items()}
            errors = {at - start: why for at, why in self.errors.items() if 0 <= at - start < size}
            yield Batch(self.first + start, piece, errors, self.separator)

    def records(self) -> list[Any]:
        if isinstance(self.content, list):
            return self.content
        rows = pa.table(dict(self.content)).to_pylist()
        return [{name: value for name, value in row.items() if value != ""} for row in rows]

    def columns(self) -> dict[str, pa.Array]:
        """Nested objects become columns such as `address.city`."""
        if not isinstance(self.content, list):
            return dict(pair for named in self.content.items() for pair in _flat_arrays(*named))
        flat = [list(_flat_values(r, "")) if isinstance(r, dict) else [] for r in self.content]
        counts = collections.Counter(name for fields in flat for name, _ in fields)
        if len(counts) > MAX_COLUMNS:
            raise BadFile(f"it has over {MAX_COLUMNS:,} fields (put numbers in a list)")
        if sum(count * 1000 <= len(flat) for count in counts.values()) > MAX_RARE_FIELDS:
            raise BadFile(
                f"over {MAX_RARE_FIELDS:,} of its fields are each in very few rows (give every row "
                "the same fields)"
            )
        cells: dict[str, list[Any]] = {name: [None] * len(flat) for name in counts}
        for place, fields in enumerate(flat):
            for name, value in fields:
                cells[name][place] = value
        return by_name(list(cells), list(map(_array, cells.values())))


class Format(Protocol):
    """A module with these two functions."""

    def batches(self, opened: Opened) -> Iterator[Batch]: ...

    def cuts(self, opened: Opened, size: int) -> Iterator[ByteRange]:
        """Cut a file into pieces of about `size` bytes. Yield nothing where it cannot be cut."""


def plain_name(name: str) -> str:
    """`Sepal Length` and `sepal_length` are one column."""
    return re.sub(r"[\s_]+", "_", name.strip().strip("\ufeff").casefold())


_plain_once = functools.lru_cache(MAX_COLUMNS)(plain_name)


def by_name(names: list[str], arrays: list[Any]) -> dict[str, Any]:
    if len(names) > MAX_COLUMNS:
        raise BadFile(f"it has over {MAX_COLUMNS:,} columns (put numbers in a list, in Parquet)")
    columns: dict[str, Any] = {}
    for place, (name, array) in enumerate(zip(names, arrays, strict=True)):
        if (name := plain_name(name) or f"unnamed:_{place}") in columns:
            raise BadFile(f"two of its columns are called {name!r:.40} (rename one)")
        columns[name] = array
    return columns


def gathered(rows: Iterable[tuple[Any, int]], first: int) -> Iterator[Batch]:
    """Batch records, each given with its size. A `BadRow` stands for one that cannot be read."""

    def batch() -> Batch:
        errors = {at: str(row) for at, row in enumerate(held) if isinstance(row, BadRow)}
        return Batch(first, [None if isinstance(row, BadRow) else row for row in held], errors)

    held: list[Any] = []
    room = BATCH_BYTES
    try:
        for row, size in rows:
            held.append(row)
            room -= size
            if room <= 0 or len(held) == BATCH_ROWS:
                yield batch()
                first, held, room = first + len(held), [], BATCH_BYTES
    except Exception:
        if held:  # the rows before the damage are good
            yield batch()
        raise
    if held:
        yield batch()


def _flat_arrays(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    if not pa.types.is_struct(array.type):
        yield name, array
        return
    for inner, values in zip(array.type, array.flatten(), strict=True):
        yield from _flat_arrays(f"{name}.{plain_name(inner.name)}", values)


def _flat_values(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flat_values(value, f"{prefix}{name}.")
        else:
            yield _plain_once(prefix + name), value


def _array(values: list[Any]) -> pa.Array:
    """Values of mixed kinds become text, as they would be in a CSV file."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        lists = [
            v if isinstance(v, list) and all(isinstance(n, int | float) for n in v) else []
            for v in values
        ]
        if (
            sum(map(bool, lists)) > len(values) / 2
        ):  # a misfit, as an empty list, spoils its own row
            return pa.array(
                [
                    None if v is None else list(map(float, is_list))
                    for v, is_list in zip(values, lists, strict=True)
                ]
            )
        has_commas = any(isinstance(value, str) and "," in value for value in values)
        texts = (v if v is None or isinstance(v, str) else _as_text(v, has_commas) for v in values)
        return pa.array([text and text.encode(errors="replace").decode() for text in texts])


def _as_text(value: Any, is_among_commas: bool) -> str:
    """Beside texts such as 1,5, the number 1.125 must not look as if it had thousands."""
    text = json.dumps(value, default=repr)
    return text + "0" * (is_among_commas and isinstance(value, float) and text[-4:-3] == ".")

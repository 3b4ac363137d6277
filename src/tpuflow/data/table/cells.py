"""One column of a batch, as text, as numbers and as hashes, however the file has spelled it."""

import functools
import json
import math
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core.schema import ColumnSchema, TableSchema
from tpuflow.core.spellings import TRUTHS
from tpuflow.data import hashing
from tpuflow.data.formats.contract import Batch
from tpuflow.data.formats.delimited_rows import content_of
from tpuflow.data.table import decimals

MISSING = pa.array(["na", "n/a", "nan", "null", "?", "#n/a", "#na", "<na>", "\\n"])
NO_NUMBER = pa.array(["none", "-", "\u2013", "\u2014", ".", "#div/0!", "#value!"])
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = (
    r"^((\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4}))([ t,].*)?"
    rf"|([a-z]+, )?(\d\d?\.?[ -]{_MONTH}|{_MONTH} \d\d?(st|nd|rd|th)?)[ ,-]+\d{{2,4}}.*)$"
)
_USUAL_TYPES = dict.fromkeys((pa.string_view(), pa.large_string()), pa.string())
_USUAL_TYPES |= {pa.binary_view(): pa.binary()}
TRUTH_WORDS = pa.array([word for pair in TRUTHS for word in pair])
_ANY_COLUMN, _ANY_TABLE = ColumnSchema(unit=None), TableSchema()
WHOLE = r"^(-?\d+)[.,]0{1,2}$"
CODE = r'^(?:=")?0*(\d+)(?:\.0+)?"?$'
_ENDLESS = r"^[-+]?inf(inity)?$"
_UNIT = re.compile("[$€£¥%]")
_DRESSING = re.compile(r"\s*[$€£¥%]\s*|(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_LIKE_NUMBER = (
    r"^[-+(\x{2212}$€£¥ ]*[\d.,][\d.,'\x{2019}\s\x{a0}\x{202f}]*(e[-+]?\d+)?[)%$€£¥\s\x{a0}]*$"
)
# A time of day or a duration, as Excel, Python and pandas write it.
_CLOCK = r"^(?:(\d+) days?,? )?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?$"
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"[-+]?\d{1,3}([.,])(?:\d{2,3}\1)*\d{3}(?:(?!\1)[.,]\d+)?")


class _Distinct(NamedTuple):
    """The different values of a column, each of which is then read once."""

    text: pa.Array
    plain: pa.Array
    is_missing: pa.Array
    places: pa.Array  # of each cell among them


class _Numbers(NamedTuple):
    numbers: np.ndarray
    words: np.ndarray
    units: np.ndarray


class Cells:
    def __init__(
        self, values: pa.Array, column: ColumnSchema = _ANY_COLUMN, table: TableSchema = _ANY_TABLE
    ) -> None:
        values = getattr(values, "storage", values)  # of an extension type, such as a tensor
        values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        if pa.types.is_duration(values.type):
            values = pa.array(values.to_numpy(False) / np.timedelta64(1, "h"), from_pandas=True)
        self.values = values.cast(_USUAL_TYPES.get(values.type, values.type))
        self.column, self._table, self.mark = column, table, column.decimal or "."

    @property
    def is_binary(self) -> bool:
        return self.values.type in (pa.binary(), pa.large_binary())

    @property
    def is_vector(self) -> bool:
        return _is_numeric(getattr(self.values.type, "value_type", pa.null()))

    @functools.cached_property
    def text(self) -> pa.Array:
        """Without spaces around it, and null where that leaves nothing."""
        values = self.values
        if pa.types.is_floating(values.type):
            values = pc.if_else(pc.is_nan(values), None, values)
        try:
            text = (
                _spelled(values) if pa.types.is_float64(values.type) else values.cast(pa.string())
            )
        except pa.ArrowException:
            found = values.to_pylist()
            text = pa.array(
                [v if v is None else json.dumps(v, default=repr) for v in found], "string"
            )
        return _trimmed(text)

    @functools.cached_property
    def categories(self) -> pa.Array:
        """In lower case, and null for a missing value. 7.0 is 7."""
        distinct, column = self._distinct, self.column
        names = distinct.plain
        if column.truths:
            places = pc.bit_wise_and(pc.index_in(names, TRUTH_WORDS), 1)
            names = pc.coalesce(pa.array(column.truths).take(places), names)
        if column.digits:  # however a spreadsheet, or a column of decimals, has written them
            bare = pc.replace_substring_regex(names, CODE, r"\1")
            padded = pc.ascii_lpad(bare, column.digits, "0")
            names = pc.if_else(pc.ascii_is_decimal(bare), padded, names)
        return pc.if_else(self._is_no_category, None, names).take(distinct.places)

    @property
    def classes(self) -> pa.Array:
        """As they are spelled, but null for a missing value."""
        distinct = self._distinct
        return pc.if_else(self._is_no_category, None, distinct.text).take(distinct.places)

    @property
    def numbers(self) -> np.ndarray:
        """NaN for what is missing, and for what is no number."""
        return self._read.numbers

    @property
    def words(self) -> np.ndarray:
        """Which cells hold something that is neither a number nor a sign for a missing one."""
        return self._read.words

    @property
    def units(self) -> np.ndarray:
        """The sign that each number has, such as € or %."""
        return self._read.units

    @property
    def missing_numbers(self) -> list[float]:
        """What `data.missing` comes to in this column, with NaN for its words."""
        return [self._number(spelling.lower()) for spelling in self._table.missing or ()]

    def facts(self, separator: str) -> dict[str, str]:
        """What the cells show of how their numbers are written."""
        if self.values.type != pa.string():
            return {}
        text = self.values if self._plain_numbers is not None else self._distinct.text
        found = decimals.facts_in(text, self.mark, separator)
        if self._plain_numbers is None:
            found |= {f"unit {unit}": "" for unit in np.unique(self.units).tolist() if unit}
        return found

    @functools.cached_property
    def _distinct(self) -> _Distinct:
        coded = (self.values if self.values.type == pa.string() else self.text).dictionary_encode()
        text = _trimmed(coded.dictionary)
        plain = pc.utf8_lower(text)
        if not pc.all(pc.string_is_ascii(plain)).as_py():
            plain = pc.utf8_normalize(plain, "NFKC")
        if pc.any(may_be_whole := pc.ends_with(plain, "0")).as_py():
            whole = pc.replace_substring_regex(plain.filter(may_be_whole), WHOLE, r"\1")
            plain = pc.replace_with_mask(plain, may_be_whole.fill_null(False), whole)
        if (given := self._table.missing) is None:
            return _Distinct(text, plain, pc.is_in(plain, MISSING), coded.indices)
        spellings = pa.array(given, pa.string())
        is_number = pc.and_(pc.is_in(plain, spellings), pc.match_substring_regex(plain, r"^-?\d+$"))
        return _Distinct(
            text, plain, pc.or_kleene(pc.is_in(text, spellings), is_number), coded.indices
        )

    @property
    def _is_no_category(self) -> pa.Array:
        distinct, table = self._distinct, self._table
        as_typed = table.is_typed and table.missing is None
        return distinct.text.is_null() if as_typed else distinct.is_missing

    @functools.cached_property
    def _plain_numbers(self) -> np.ndarray | None:
        """Nothing, unless every cell is empty or a number that needs no reading of ours."""
        if _is_numeric(self.values.type):
            return _floats(self.values)
        if self.values.type != pa.string():
            return None
        text = self.values
        if self.mark == ",":
            if b"." in content_of(text).to_pybytes():
                return None
            text = pc.replace_substring(text, ",", ".")
        try:
            _floats(_without_empty(text[:16]))  # for Arrow is slow to fail on many
            return _floats(_without_empty(text))
        except pa.ArrowInvalid:
            return None

    @functools.cached_property
    def _read(self) -> _Numbers:
        count, given = len(self.values), self._table.missing
        if (numbers := self._plain_numbers) is not None:
            codes = self.missing_numbers
            numbers = np.where(np.isin(numbers, codes), np.nan, numbers) if codes else numbers
            return _Numbers(numbers, np.zeros(count, bool), np.zeros(count, "U1"))
        distinct = self._distinct
        said, is_void = pc.utf8_lower(distinct.text), _flags(distinct.is_missing)
        are_likely = _flags(pc.match_substring_regex(said, f"{_LIKE_NUMBER}|{_CLOCK}"))
        likely = np.flatnonzero(are_likely & ~is_void)
        numbers, units = np.full(len(said) + 1, np.nan), np.zeros(len(said) + 1, "U1")
        for at, word in zip(likely.tolist(), said.take(likely).to_pylist(), strict=True):
            numbers[at], units[at] = self._number(word), "".join(_UNIT.findall(word)[:1])
        if self.column.truths == TRUTHS[-1]:  # a column of 0 and 1, now as words
            truths = _floats(pc.bit_wise_and(pc.index_in(said, TRUTH_WORDS[:4]), 1))
            numbers[:-1] = np.where(np.isnan(truths), numbers[:-1], truths)
        is_void |= _flags(said.is_null()) | _flags(pc.match_substring_regex(said, _ENDLESS))
        is_void |= _flags(pc.is_in(distinct.plain, NO_NUMBER)) & (given is None)
        words = np.isnan(numbers) & np.append(~is_void, False)
        places = distinct.places.fill_null(-1).to_numpy()
        return _Numbers(numbers[places], words[places], units[places])

    def vectors(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return lists of numbers as a matrix, and which cells are no such list."""
        matrix, wrong = np.full((len(self.values), size), np.nan), _flags(self.values.is_valid())
        if self.is_vector:
            fits = _flags(pc.equal(pc.list_value_length(self.values), size))
            matrix[fits] = _floats(self.values.filter(fits).flatten()).reshape(-1, size)
            wrong &= ~fits
        return matrix, wrong

    def hashes(self) -> np.ndarray:
        """0 for what is missing and for a date, whose spelling changes with each program."""
        if self.is_binary:
            return hashing.of_values(self.values)
        if self.is_vector:
            sizes = pc.list_value_length(self.values).fill_null(0).to_numpy().astype(np.int64)
            sums = np.append(np.uint64(0), _of_numbers(_floats(self.values.flatten())).cumsum())
            return sums[sizes.cumsum()] - sums[sizes.cumsum() - sizes]
        if not self.words.any():
            return _of_numbers(self.numbers)
        distinct = self._distinct
        said = pc.if_else(pc.match_substring_regex(distinct.plain, DATE), None, distinct.plain)
        of_words = hashing.of_values(said)[distinct.places.fill_null(0).to_numpy()]
        return np.where(self.words, of_words, _of_numbers(self.numbers))

    def lost_digits(self) -> np.ndarray | int:
        """Hashes of the large numbers that float32, and so `hashes`, cannot tell apart."""
        is_plain = not self.is_binary and not self.is_vector
        if not is_plain or not (are_large := abs(self.numbers) > 2**24).any():
            return 0
        return np.where(are_large, hashing.splitmix(self.numbers.view(np.uint64)), np.uint64(0))

    def _number(self, word: str) -> float:
        if ":" in word and (clock := re.match(_CLOCK, word)):
            days, hours, minutes, seconds = (float(part or 0) for part in clock.groups())
            return 24 * days + hours + minutes / 60 + seconds / 3600
        word = _DRESSING.sub("", word).replace("\u2212", "-")
        word = f"-{word[1:-1]}" if word[:1] + word[-1:] == "()" else word
        either = _EITHER.fullmatch(word)
        if (grouped := _GROUPED.fullmatch(word)) and not re.match(r"[-+]?0", word):
            word = word if either and either[1] == self.mark else word.replace(grouped[1], "")
        try:
            return float(word.replace(",", "."))
        except ValueError:
            return math.nan


def cells_of(batch: Batch, table: TableSchema = _ANY_TABLE) -> dict[str, Cells]:
    return {
        name: Cells(values, table.columns.get(name, _ANY_COLUMN), table)
        for name, values in batch.columns().items()
    }


def _trimmed(text: pa.Array) -> pa.Array:
    return _without_empty(pc.utf8_trim_whitespace(text))


def _without_empty(text: pa.Array) -> pa.Array:
    ends = np.frombuffer(text.buffers()[1], np.int32)[text.offset :][: len(text) + 1]
    return text if np.diff(ends).all() else pc.if_else(pc.equal(text, ""), None, text)


def _spelled(values: pa.Array) -> pa.Array:
    """Whole numbers keep all their digits: pandas makes floats of ids if one is missing."""
    is_whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**53))
    whole = pc.if_else(is_whole, values, None).cast(pa.int64()).cast(pa.string())
    return pc.coalesce(whole, values.cast(pa.string()))


def _is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _floats(values: pa.Array) -> np.ndarray:
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _flags(values: pa.Array) -> np.ndarray:
    return values.fill_null(False).to_numpy(zero_copy_only=False).copy()


def _of_numbers(numbers: np.ndarray) -> np.ndarray:
    """As float32, so that a number is the same in CSV and in Parquet."""
    with np.errstate(over="ignore"):
        bits = (numbers.astype(np.float32) + np.float32(0)).view("<u4").astype(np.uint64)
    return np.where(np.isfinite(numbers), hashing.splitmix(bits), np.uint64(0))

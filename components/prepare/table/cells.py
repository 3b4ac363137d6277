"""One column of a batch, as text, as numbers and as hashes, however the file has spelled it."""

import contextlib
import functools
import json
import math
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.components.prepare import hashing
from tpuflow.components.prepare.formats.contract import Batch

MISSING = pa.array(["na", "n/a", "nan", "null", "?", "#n/a", "#na", "<na>", "\\n"])
NO_NUMBER = pa.array(["none", "-", "\u2013", "\u2014", ".", "#div/0!", "#value!"])
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = (
    r"^((\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4}))([ t,].*)?"
    rf"|([a-z]+, )?(\d\d?\.?[ -]{_MONTH}|{_MONTH} \d\d?(st|nd|rd|th)?)[ ,-]+\d{{2,4}}.*)$"
)
_USUAL_TYPES = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
_DRESSING = re.compile(r"\s*[$€£¥%]\s*|(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_LIKE_NUMBER = (
    r"^[-+(\x{2212}$€£¥ ]*[\d.,][\d.,'\x{2019}\s\x{a0}\x{202f}]*(e[-+]?\d+)?[)%$€£¥\s\x{a0}]*$"
)
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"[-+]?\d{1,3}([.,])(?:\d{2,3}\1)*\d{3}(?:(?!\1)[.,]\d+)?")


class Cells:
    def __init__(self, values: pa.Array, decimal_mark: str = ".") -> None:
        values = getattr(values, "storage", values)  # of an extension type, such as a tensor
        values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        self.values = values.cast(_USUAL_TYPES.get(values.type, values.type))
        self._mark = decimal_mark
        self.ambiguous = ""  # a value such as 1,234, where the file does not tell what it means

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
        text = pc.utf8_trim_whitespace(text)
        return pc.if_else(pc.equal(text, ""), None, text)

    @functools.cached_property
    def categories(self) -> pa.Array:
        """In lower case, and null for the usual words for a missing value. 7.0 is 7."""
        coded = self.text.dictionary_encode()
        names = pc.utf8_normalize(pc.utf8_lower(coded.dictionary), "NFKC")
        names = pc.replace_substring_regex(names, r"^(-?\d+)[.,]0{1,2}$", r"\1")
        return pc.if_else(pc.is_in(names, MISSING), None, names).take(coded.indices)

    @property
    def classes(self) -> pa.Array:
        """As they are spelled, but null for the usual words for a missing value."""
        return pc.if_else(self.categories.is_null(), None, self.text)

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """NaN for what is missing, and for what is no number."""
        if _is_numeric(self.values.type):
            return _floats(self.values)
        text = self.text
        with contextlib.suppress(pa.ArrowInvalid):
            if self._mark == "." or not pc.any(pc.match_substring(text, ".")).as_py():
                return _floats(pc.replace_substring(text, ",", ".") if self._mark == "," else text)
        coded = pc.utf8_lower(text).dictionary_encode()
        likely = np.flatnonzero(_flags(pc.match_substring_regex(coded.dictionary, _LIKE_NUMBER)))
        parsed = np.full(len(coded.dictionary) + 1, np.nan)
        parsed[likely] = [self._number(word) for word in coded.dictionary.take(likely).to_pylist()]
        return parsed[coded.indices.fill_null(-1).to_numpy()]

    @functools.cached_property
    def words(self) -> np.ndarray:
        """Which cells hold something that is neither a number nor a sign for a missing one."""
        words = np.isnan(self.numbers)
        if words.any() and not _is_numeric(self.values.type):
            said = Cells(self.values.filter(words)).categories
            is_endless = pc.match_substring_regex(said, r"^[-+]?inf(inity)?$")
            words[words] = _flags(pc.invert(pc.or_(pc.is_in(said, NO_NUMBER), is_endless)))
            return words
        return np.zeros_like(words)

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
        hashes = _of_numbers(self.numbers)
        if self.words.any():
            coded = self.categories.filter(self.words).dictionary_encode()
            said = pc.if_else(
                pc.match_substring_regex(coded.dictionary, DATE), None, coded.dictionary
            )
            hashes[self.words] = hashing.of_values(said)[coded.indices.to_numpy()]
        return hashes

    def _number(self, word: str) -> float:
        word = _DRESSING.sub("", word).replace("\u2212", "-")
        word = f"-{word[1:-1]}" if word[:1] + word[-1:] == "()" else word
        either = _EITHER.fullmatch(word)
        if either and not self._mark:
            self.ambiguous = word
        if (grouped := _GROUPED.fullmatch(word)) and not re.match(r"[-+]?0", word):
            word = word if either and either[1] == self._mark else word.replace(grouped[1], "")
        try:
            return float(word.replace(",", "."))
        except ValueError:
            return math.nan


def cells_of(batch: Batch) -> dict[str, Cells]:
    marks = batch.decimal_marks
    return {name: Cells(values, marks.get(name, ".")) for name, values in batch.columns().items()}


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

"""Text in TensorFlow, normalised as `data/table/cells.py` does it.

Core TensorFlow has no Unicode normalisation. But two texts are equal in NFKC if they are in NFKD,
which only replaces each character by a table, and sorts the accents.
"""

import functools
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from tpuflow.data.table import cells

_CODE_POINTS = *range(0xD800), *range(0xE000, 0x30000)  # no later one has a case or a decomposition


class Text(NamedTuple):
    trimmed: tf.Tensor
    plain: tf.Tensor  # in lower case and NFKD, and with 7 for 7.0
    is_missing: tf.Tensor  # by its spelling, where it is not empty
    is_valid: tf.Tensor  # as UTF-8


class Texts:
    """Makes lookup tables, and keeps them for the SavedModel to store."""

    def __init__(self, missing: tuple[str, ...] | None) -> None:
        self.missing, self.tables = missing, list[Any]()

    def look_up(self, keys: tf.Tensor, entries: Mapping[Any, Any], default: Any) -> tf.Tensor:
        kind = tf.string if isinstance(default, str) else tf.int32
        if not entries:
            return tf.fill(tf.shape(keys), default)
        with tf.init_scope():
            both = tf.constant([*entries], keys.dtype), tf.constant([*entries.values()], kind)
            table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(*both), default)
        self.tables.append(table)
        return table.lookup(keys)

    def are_in(self, keys: tf.Tensor, words: Iterable[str]) -> tf.Tensor:
        return self.look_up(keys, dict.fromkeys(words, 1), 0) > 0

    def read(self, values: tf.Tensor) -> Text:
        spaces = f"[{_characters().spaces}]+"
        valid = tf.strings.unicode_transcode(values, "UTF-8", "UTF-8")
        trimmed = tf.strings.regex_replace(valid, f"^{spaces}|{spaces}$", "")
        plain = tf.reshape(self._normalized(tf.reshape(trimmed, [-1])), tf.shape(values))
        plain = tf.strings.regex_replace(plain, cells.WHOLE, r"\1")
        if self.missing is None:
            is_missing = self.are_in(plain, cells.MISSING.to_pylist())
        else:
            is_whole = tf.strings.regex_full_match(plain, r"-?\d+")
            is_missing = self.are_in(trimmed, self.missing)
            is_missing |= is_whole & self.are_in(plain, self.missing)
        return Text(trimmed, plain, is_missing, valid == values)

    def is_void(self, text: Text) -> tf.Tensor:
        """Whether it stands for a missing number or date."""
        signs = cells.NO_NUMBER.to_pylist() if self.missing is None else ()
        return (text.trimmed == "") | text.is_missing | self.are_in(text.plain, signs)

    def _normalized(self, values: tf.Tensor) -> tf.Tensor:
        split = tf.strings.unicode_split(values, "UTF-8")
        others = self.look_up(split.values, _characters().replacements, "")
        replaced = tf.where(others == "", split.values, others)
        joined = tf.strings.unsorted_segment_join(replaced, split.value_rowids(), split.nrows())
        points = tf.strings.unicode_decode(joined, "UTF-8")
        classes = self.look_up(points.values, _characters().combining_classes, 0)
        letters = tf.cumsum(tf.cast(classes == 0, tf.int64)) + points.value_rowids()
        order = tf.argsort(256 * letters + tf.cast(classes, tf.int64), stable=True)
        return tf.strings.unicode_encode(
            points.with_values(tf.gather(points.values, order)), "UTF-8"
        )


def decomposed(names: Iterable[str]) -> list[str | None]:
    """Return them as `Text.plain` has them, or None for one that no cell is normalised to."""
    given = pa.array(names, pa.string())
    is_normal = pc.equal(pc.utf8_normalize(given, "NFKC"), given)
    return pc.if_else(is_normal, pc.utf8_normalize(given, "NFKD"), None).to_pylist()


class _Characters(NamedTuple):
    spaces: str
    replacements: dict[str, str]
    combining_classes: dict[int, int]


@functools.cache
def _characters() -> _Characters:
    """From Arrow, whose idea of a space or a capital is the one that counts."""
    letters = list(map(chr, _CODE_POINTS))
    every = pa.array(letters)
    plain = pc.utf8_normalize(pc.utf8_lower(every), "NFKD").to_pylist()
    return _Characters(
        "".join(every.filter(pc.equal(pc.utf8_trim_whitespace(every), "")).to_pylist()),
        {letter: other for letter, other in zip(letters, plain, strict=True) if letter != other},
        {ord(it): found for it in letters if (found := unicodedata.combining(it))},
    )

"""From a tensor for each raw column to a task's batch, as `data/table/encoding.py` gets there."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tpuflow.checkpoints.savedmodel import dates, images
from tpuflow.checkpoints.savedmodel.text import Texts, decomposed
from tpuflow.core.schema import (
    CATEGORIES,
    NUMBERS,
    ColumnSchema,
    Preprocessing,
    TableSchema,
    input_column,
    source_of,
)
from tpuflow.core.spellings import TRUTHS
from tpuflow.data.images import Depth
from tpuflow.data.table import dates as date_parts
from tpuflow.data.table.cells import CODE, Cells
from tpuflow.data.table.encoding import MAX_CATEGORY
from tpuflow.data.table.fitting import table_of
from tpuflow.models.tasks.inputs import UNSEEN

Tensors = dict[str, tf.Tensor]
_NAN = np.float64("nan")


class Columns:
    """Columns of one kind are read together, so that the graph stays small for a wide table."""

    def __init__(self, learnt: Preprocessing, missing: tuple[str, ...] | None) -> None:
        table = table_of(learnt)
        self._learnt, self._table = learnt, table or TableSchema()
        self._depth = Depth(table.pixels, "model") if table else Depth({}, "image")
        self.texts = Texts(self._table.missing if missing is None else missing)
        inputs = learnt.row.inputs
        self._numbers, self._categories = (
            inputs[group].names if group in inputs else () for group in (NUMBERS, CATEGORIES)
        )
        self._dated = [*dict.fromkeys(source_of(n) for n in self._numbers if source_of(n) != n)]
        self._percentages = [name for name in self._numbers if self._schema(name).unit == "%"]
        self._errors = list[tf.Tensor]()

    def specs(self) -> dict[str, tf.TensorSpec]:
        kinds = dict.fromkeys(map(source_of, self._numbers), tf.float64)
        kinds |= dict.fromkeys(map(source_of, [*self._categories, *self._percentages]), tf.string)
        specs = {name: tf.TensorSpec([None], kind) for name, kind in kinds.items()}
        for name, column in self._learnt.row.inputs.items():
            if column.kind == "image":
                specs[name] = tf.TensorSpec([None], tf.string)
            elif not column.names:
                specs[name] = tf.TensorSpec([None, *column.shape], tf.float64)
        return specs

    def encode(self, raw: Tensors) -> tuple[Tensors, tf.Tensor]:
        """Return the batch, and each row's error or an empty text."""
        rows = tf.stack([tf.shape(it)[0] for it in raw.values()])
        tf.debugging.assert_equal(rows, rows[0], "Every input needs the same number of rows.")
        self._errors, batch = [tf.fill([rows[0], 1], "")], {}
        numbers, categories = self._dates(raw)
        for name, column in self._learnt.row.inputs.items():
            if name == NUMBERS:
                found = self._as_numbers(raw, numbers)
            elif name == CATEGORIES:
                found = self._as_indices(raw | categories)
            elif column.kind == "image":
                found, errors = images.decode_all(raw[name], column, self._depth)
                self._errors.append(errors[:, None])
            else:
                found = tf.cast(raw[name], tf.float32)
            batch[input_column(name)] = found
        errors = tf.concat(self._errors, 1)
        return batch, tf.gather(errors, tf.argmax(tf.cast(errors != "", tf.int32), 1), batch_dims=1)

    def _schema(self, name: str) -> ColumnSchema:
        return self._table.columns.get(name) or ColumnSchema()

    def _reject(self, are_wrong: tf.Tensor, names: Sequence[str], why: str) -> None:
        self._errors.append(tf.where(are_wrong, [f"its {name} {why}" for name in names], ""))

    def _dates(self, raw: Tensors) -> tuple[Tensors, Tensors]:
        if not (names := self._dated):
            return {}, {}
        text = self.texts.read(_stacked(raw, names))
        parts, is_void = dates.parts_of(text.trimmed), self.texts.is_void(text)
        self._reject(~is_void & ~parts.is_date, names, "is no date like 2026-12-31T23:59:00Z")

        def named(kinds: Sequence[str], found: Sequence[tf.Tensor], nothing: Any) -> Tensors:
            return {
                date_parts.named(name, (kind,))[0]: column
                for kind, part in zip(kinds, found, strict=True)
                for name, column in _unstacked(tf.where(is_void, nothing, part), names).items()
            }

        return (
            named(date_parts.NUMBERS, parts.numbers, _NAN),
            named(date_parts.CATEGORIES, parts.categories, ""),
        )

    def _as_numbers(self, raw: Tensors, of_dates: Tensors) -> tf.Tensor:
        names, read = self._numbers, self._as_percentages(raw) | of_dates
        numbers = _stacked(raw | read, names)
        if self.texts.missing:
            table = TableSchema(missing=self.texts.missing)
            codes = [Cells(pa.nulls(0), self._schema(n), table).missing_numbers for n in names]
            is_code = tf.reduce_any(numbers[..., None] == np.array(codes), -1)
            numbers = tf.where(is_code & [name not in read for name in names], _NAN, numbers)
        sizes = tf.abs(numbers)
        self._reject((sizes > np.finfo("f4").max) & (sizes < math.inf), names, "is too large")
        offsets = np.array([self._schema(name).offset for name in names], np.float64)
        return tf.cast(numbers - offsets, tf.float32)

    def _as_percentages(self, raw: Tensors) -> Tensors:
        """They come as text, since a bare 5 may mean 5% or 500%."""
        if not (names := self._percentages):
            return {}
        text = self.texts.read(_stacked(raw, names))
        pattern, is_void = r"(-?\d{1,30}([.,]\d{1,30})?) ?%|0", self.texts.is_void(text)
        fits = tf.strings.regex_full_match(text.trimmed, pattern)
        # Only the column's own decimal mark cannot be one for thousands.
        has_comma = tf.strings.regex_full_match(text.trimmed, ".*,.*")
        is_open = tf.strings.regex_full_match(text.trimmed, r"-?[1-9]\d{0,2}[.,]\d{3}\D*")
        fits &= ~is_open | (has_comma == [self._schema(name).decimal == "," for name in names])
        self._reject(~is_void & ~fits, names, "is no percentage like 12.5%")
        bare = tf.strings.regex_replace(tf.strings.regex_replace(text.trimmed, " ?%", ""), ",", ".")
        numbers = tf.strings.to_number(tf.where(fits & ~is_void, bare, "nan"), tf.float64)
        return _unstacked(numbers, names)

    def _as_indices(self, raw: Tensors) -> tf.Tensor:
        names, texts = self._categories, self.texts
        schemas, text = list(map(self._schema, names)), texts.read(_stacked(raw, names))
        self._reject(~text.is_valid, names, "is not UTF-8")
        are_long = tf.strings.length(text.plain, "UTF8_CHAR") > MAX_CATEGORY
        self._reject(are_long, names, f"has over {MAX_CATEGORY:,} characters")

        places = {word: place for pair in TRUTHS for place, word in enumerate(pair)}
        truth = texts.look_up(text.plain, places, -1)
        false, true = zip(*(it.truths or ("", "") for it in schemas), strict=True)
        is_truth = (truth >= 0) & [bool(it.truths) for it in schemas]
        plain = tf.where(is_truth, tf.where(truth == 1, true, false), text.plain)
        bare = tf.strings.regex_replace(plain, CODE, r"\1")
        is_code = tf.strings.regex_full_match(bare, r"\d+") & [bool(it.digits) for it in schemas]
        plain = tf.where(is_code, bare, plain)

        entries, starts, start = {}, [], 0
        for schema, vocabulary in zip(schemas, self._learnt.vocabularies, strict=True):
            for place, name in enumerate(decomposed(vocabulary), start + 1):
                if key := name and _without_zeros(name, schema.digits):
                    entries[f"{start}:{key}"] = place
            starts.append(start)  # which is the index of a missing value
            start += 1 + len(vocabulary)
        keys = tf.constant([f"{it}:" for it in starts]) + plain
        is_missing = text.trimmed == ""
        if not (self._table.is_typed and texts.missing is None):
            is_missing |= text.is_missing & [source_of(name) == name for name in names]
        return tf.where(is_missing, starts, texts.look_up(keys, entries, UNSEEN))


def _without_zeros(name: str, digits: int) -> str:
    """Empty for a code that is padded otherwise than any cell will be."""
    if not digits or not re.fullmatch("[0-9]+", name):
        return name
    bare = name.lstrip("0") or "0"
    return bare if bare.zfill(digits) == name else ""


def _stacked(columns: Mapping[str, tf.Tensor], names: Sequence[str]) -> tf.Tensor:
    return tf.stack([columns[name] for name in names], 1)


def _unstacked(matrix: tf.Tensor, names: Sequence[str]) -> Tensors:
    return dict(zip(names, tf.unstack(matrix, len(names), 1), strict=True))

"""ISO 8601 dates in TensorFlow, as the parts that `data/table/dates.py` gives."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tpuflow.data.table.dates import DAY, WEEKDAYS

_ISO = (
    r"^([1-9]\d{3})-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
    r"(?:[ T]([01]\d|2[0-3]):([0-5]\d)(?::([0-5]\d(?:\.\d{1,9})?))?"
    r"(?:Z| UTC|([-+])([01]\d|2[0-3])(?::?([0-5]\d))?)?)?$"
)
_FIRST_YEAR = 999  # which a time zone can reach from the year 1000
_MONTHS = np.arange(np.datetime64(f"0{_FIRST_YEAR}-01"), np.datetime64("10000-03"))


class Parts(NamedTuple):
    numbers: list[tf.Tensor]
    categories: list[tf.Tensor]
    is_date: tf.Tensor


def parts_of(text: tf.Tensor) -> Parts:
    is_date = tf.strings.regex_full_match(text, _ISO)
    text = tf.where(is_date, text, "1970-01-01")

    def number(groups: str, kind: tf.DType = tf.int64) -> tf.Tensor:
        return tf.strings.to_number(tf.strings.regex_replace(text, _ISO, groups), kind)

    first_days = tf.constant(_MONTHS.astype("datetime64[D]").astype(np.int32))
    month = 12 * (number(r"\1") - _FIRST_YEAR) + number(r"\2") - 1
    day = tf.gather(first_days, month) + number(r"\3", tf.int32) - 1
    is_date &= day < tf.gather(first_days, month + 1)
    minutes = 60 * (number(r"0\4") - number(r"\70\8")) + number(r"0\5") - number(r"\70\9")
    days, minutes = day + tf.cast(minutes // 1440, tf.int32), minutes % 1440
    seconds = 60 * tf.cast(minutes, tf.float64) + number(r"0\6", tf.float64)
    months = tf.searchsorted(first_days, tf.reshape(days, [-1]), "right") - 1
    months = tf.reshape(months, tf.shape(days))
    of_month = tf.cast(1 + days - tf.gather(first_days, months), tf.float64)
    return Parts(
        [tf.cast(days, tf.float64) + seconds / DAY, of_month, seconds / 3600],
        [tf.gather(WEEKDAYS.to_pylist(), days % 7), tf.strings.as_string(1 + months % 12)],
        is_date,
    )

"""From a task's answers to outputs that are named as the batch results' columns."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tpuflow.core.schema import ERROR, LOG_LOSSES, Preprocessing
from tpuflow.models.contracts import GIVES_NAN, MAX_LISTED

Tensors = dict[str, tf.Tensor]


def results(learnt: Preprocessing, kind: str, answers: Tensors, errors: tf.Tensor) -> Tensors:
    """`kind` is a built-in task, or `embedding`. A row with an error has no answer."""
    for it in (it for it in answers.values() if it.dtype.is_floating):
        has_nan = tf.reduce_any(tf.math.is_nan(it), list(range(1, it.shape.rank)))
        errors = tf.where(has_nan & (errors == ""), GIVES_NAN, errors)
    found, legends = _DECODERS[kind](learnt, answers)

    def if_readable(it: tf.Tensor) -> tf.Tensor:
        nothing = tf.constant("" if it.dtype == tf.string else math.nan, it.dtype)
        return tf.where(tf.reshape(errors == "", [-1] + [1] * (it.shape.rank - 1)), it, nothing)

    # TF Serving's REST API and BigQuery need every output to have a row for each row.
    tiled = {
        name: tf.tile(tf.constant(it)[None], [tf.size(errors), 1]) for name, it in legends.items()
    }
    return {name: if_readable(it) for name, it in found.items()} | tiled | {ERROR: errors}


Decoded = tuple[Tensors, dict[str, Any]]  # the answers, and what names their columns


def _with_scores(learnt: Preprocessing, answers: Tensors, found: Tensors) -> Decoded:
    found |= {"scores": answers["scores"]}
    if "of" in answers:
        return found | {"classes": tf.gather(learnt.classes, answers["of"])}, {}
    return found, {"classes": learnt.classes}


def _classes(learnt: Preprocessing, answers: Tensors) -> Decoded:
    found = {"prediction": tf.gather(learnt.classes, answers["index"]), "score": answers["score"]}
    return _with_scores(learnt, answers, found)


def _tags(learnt: Preprocessing, answers: Tensors) -> Decoded:
    has, count = answers["has"], len(learnt.classes)
    most = tf.reduce_max(tf.reduce_sum(tf.cast(has, tf.int32), 1))
    width = count if count <= MAX_LISTED else tf.maximum(most, 1)
    flags, places = tf.math.top_k(tf.cast(has, tf.int32), width)  # which keeps equals in order
    tags = tf.where(flags > 0, tf.gather(learnt.classes, places), "")
    return _with_scores(learnt, answers, {"prediction": tags})


def _numbers(learnt: Preprocessing, answers: Tensors) -> Decoded:
    assert learnt.target
    given = tf.transpose(tf.cast(answers["value"], tf.float64), [0, 2, 1])  # rows, levels, targets
    mean, deviation = np.array(learnt.target.mean), np.array(learnt.target.deviation)
    values = given * mean if learnt.loss in LOG_LOSSES else given * deviation + mean
    values = values if learnt.targets else values[..., 0]
    middle = abs(np.array(learnt.levels or [0.5], "f4") - 0.5).argmin()
    found = {"prediction": values[:, middle]}
    legends: dict[str, Any] = {"targets": learnt.targets} if learnt.targets else {}
    if learnt.is_published:
        found["score"] = tf.cast(tf.sigmoid(found["prediction"]), tf.float32)
    if learnt.loss == "quantile":
        found["quantiles"], legends["levels"] = values, np.array(learnt.levels)
    return found, legends


_DECODERS = {
    "classify": _classes,
    "tag": _tags,
    "regress": _numbers,
    "embedding": lambda _, answers: ({"prediction": answers["vector"]}, {}),
}

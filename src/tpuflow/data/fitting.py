"""What a model must know of the train split: its scales, vocabularies and targets."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core import columns
from tpuflow.core.errors import InputError
from tpuflow.core.schema import (
    CATEGORIES,
    IDS,
    LABEL,
    NUMBERS,
    WEIGHT,
    Preprocessing,
    Scale,
    Schema,
    input_column,
)
from tpuflow.data import classes, targets
from tpuflow.data.blocks import Blocks, Sample
from tpuflow.data.id_lookups import store_lookups
from tpuflow.data.sources.contract import Contents, Request

SAMPLE_ROWS, SAMPLE_VALUES = 2**17, 2**22
MAX_VOCABULARY = 4096
MAX_BINS, MAX_TABLE_BINS = 16, 4096  # of one column, and of all


def train_sample(request: Request, row: Schema, train: Blocks) -> pa.Table:
    """The labels, numbers and categories of rows from all over the split."""
    inputs = {
        n: c for n, c in row.inputs.items() if c.kind in ("numbers", "categories", "sentence")
    }
    width = sum(column.size for column in inputs.values())
    rows = max(1000, min(SAMPLE_ROWS, SAMPLE_VALUES // max(1, width)))
    weight = [WEIGHT] if request.has_labels and train.has(WEIGHT) else []
    sample = Sample(train, rows if inputs or weight or request.learns_numbers else 1)
    return sample.whole([LABEL, *weight, *map(input_column, inputs)])


def learn(
    request: Request,
    contents: Contents,
    labels: Mapping[str, Counter[str]],
    sample: pa.Table,
    splits: Mapping[str, Blocks],
) -> Preprocessing:
    row = contents.row
    numbers = {
        name: columns.to_numpy(sample, name, column).reshape(len(sample), -1)
        for name, column in row.inputs.items()
        if column.kind == "numbers"
    }
    categories = columns.categories(sample, CATEGORIES) if CATEGORIES in row.inputs else []
    has_target = request.learns_numbers and (row.label or IDS not in row.inputs)
    has_classes = request.has_labels and not request.learns_numbers
    vocabularies = list(map(_vocabulary, categories))
    learnt = Preprocessing(
        row=row,
        classes=(),
        scales={name: _scale(values) for name, values in numbers.items()},
        quantiles=_quantiles(numbers[NUMBERS]) if NUMBERS in numbers else (),
        vocabularies=tuple(tuple(counts) for counts in vocabularies),
        category_counts=tuple(
            (values.null_count, *counts.values())
            for values, counts in zip(categories, vocabularies, strict=True)
        ),
        table=contents.table,
    )
    if has_classes:
        found = classes.learn(request, contents, labels, sample, splits["train"].rows)
        return learnt.model_copy(update=found)
    learnt = learnt.model_copy(update=_targets(request, row, sample) if has_target else {})
    if IDS in row.inputs:
        liked = {"liked_above": _liked_above(request, row.label, sample)}
        liked["uses_features"] = bool(row.user_features + row.item_features)
        return learnt.model_copy(update=liked | store_lookups(request.layout, row, splits))
    return learnt


def _liked_above(request: Request, label: str, sample: pa.Table) -> float:
    if not label:
        if request.liked_above is not None:
            raise InputError("task_options.liked_above: there are no labels. Name data.label.")
        return 0
    liked = (
        targets.liked_above(label, sample) if request.liked_above is None else request.liked_above
    )
    if not (columns.numeric_labels(sample) > liked).any():
        raise InputError(
            f"task_options.liked_above: no {label} is above {liked:g}, so no user likes anything. "
            "Set it lower."
        )
    return liked


def _scale(rows: np.ndarray) -> Scale:
    means, deviations = [], []
    for column in rows.T:
        known = column[np.isfinite(column)].astype(np.float64)
        mean, deviation = (known.mean(), known.std()) if len(known) else (0, 0)
        means.append(mean)
        deviations.append(deviation if deviation > 1e-9 * abs(mean) else 1)
    return Scale(mean=tuple(means), deviation=tuple(deviations))


def _quantiles(rows: np.ndarray) -> tuple[tuple[float, ...], ...]:
    """Few rows get few bins, which they could otherwise learn by heart."""
    bins = max(1, min(MAX_BINS, MAX_TABLE_BINS // rows.shape[1], len(rows) // 128))
    known = (column[np.isfinite(column)] for column in rows.T)
    edges = (
        np.quantile(c if len(c) else [0], np.linspace(0, 1, bins + 1), method="nearest")
        for c in known
    )
    return tuple(tuple(found.tolist()) for found in edges)


def _vocabulary(values: pa.Array) -> dict[str, int]:
    counts = [(-c["counts"], c["values"]) for c in pc.value_counts(values.drop_null()).to_pylist()]
    return dict(sorted((name, -count) for count, name in sorted(counts)[:MAX_VOCABULARY]))


def _targets(request: Request, row: Schema, sample: pa.Table) -> dict[str, object]:
    names = request.labels if request.data.label else row.labels
    matrix = columns.target_matrix(sample, len(names) or 1)
    if len(wrong := np.flatnonzero(~np.isfinite(matrix).any(1))):
        raise InputError(
            f"task: regress learns numbers, but a label is {sample[LABEL][wrong[0]].as_py()!r:.40}."
            " Name another in data.label, or set task to classify."
        )
    known = [labels[np.isfinite(labels)] for labels in matrix.T]
    for name in (name for name, labels in zip(names, known, strict=False) if not len(labels)):
        raise InputError(f"data.label: no row to train on has a number for {name}. Leave it out.")
    loss = {} if IDS in row.inputs else targets.suited_loss(known)
    return {"target": _scale(matrix), "targets": names} | loss

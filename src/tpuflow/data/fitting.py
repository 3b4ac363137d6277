"""What a model must know of the train split: its classes, scales and vocabularies."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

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
    Preprocessing,
    Scale,
    Schema,
    input_column,
)
from tpuflow.core.spellings import case_may_matter, plain_label
from tpuflow.data import shards, targets
from tpuflow.data.blocks import Blocks, Sample
from tpuflow.data.formats.contract import plain_name
from tpuflow.data.id_lookups import store_lookups
from tpuflow.data.sources.contract import Contents, Request

SAMPLE_ROWS, SAMPLE_VALUES = 2**17, 2**22
MAX_VOCABULARY = 4096
MAX_BINS, MAX_TABLE_BINS = 16, 4096  # of one column, and of all
NAMED_CLASSES = 10
_INTERVAL = re.compile(r"\([^'\"]*\]|\[[^'\"]*\)|\[\d+-\d+\]")
_LIST = re.compile(r"""\[([^\[\]()]*)\]|\{['"].*\}|\(['"].*\)""", re.DOTALL)


def train_sample(request: Request, row: Schema, train: Blocks) -> pa.Table:
    """The labels, numbers and categories of rows from all over the split."""
    inputs = {
        n: c for n, c in row.inputs.items() if c.kind in ("numbers", "categories", "sentence")
    }
    width = sum(column.size for column in inputs.values())
    rows = max(1000, min(SAMPLE_ROWS, SAMPLE_VALUES // max(1, width)))
    sample = Sample(train, rows if inputs or request.learns_numbers else 1)
    names = [LABEL, *map(input_column, inputs)]
    return sample.whole(names)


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
    learnt = Preprocessing(
        row=row,
        classes=_classes(request, contents, labels) if has_classes else (),
        scales={name: _scale(values) for name, values in numbers.items()},
        quantiles=_quantiles(numbers[NUMBERS]) if NUMBERS in numbers else (),
        vocabularies=tuple(map(_vocabulary, categories)),
        target=_target(sample) if has_target else None,
        table=contents.table,
    )
    if IDS in row.inputs:
        liked = {"liked_above": _liked_above(request, row.label, sample)}
        lookups = store_lookups(request.layout, row.inputs[IDS], splits)
        return learnt.model_copy(update=liked | lookups)
    return learnt.model_copy(update=targets.suited_loss(sample)) if has_target else learnt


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


def _vocabulary(values: pa.Array) -> tuple[str, ...]:
    counts = [(-c["counts"], c["values"]) for c in pc.value_counts(values.drop_null()).to_pylist()]
    return tuple(sorted(name for _, name in sorted(counts)[:MAX_VOCABULARY]))


def _target(sample: pa.Table) -> Scale:
    labels = columns.numeric_labels(sample)
    if len(wrong := np.flatnonzero(~np.isfinite(labels))):
        raise InputError(
            f"task: regress learns numbers, but a label is {sample[LABEL][wrong[0]].as_py()!r:.40}."
            " Name another in data.label, or set task to classify."
        )
    return _scale(labels[:, None])


def _classes(
    request: Request, contents: Contents, labels: Mapping[str, Counter[str]]
) -> tuple[str, ...]:
    seen = sorted(set().union(*labels.values()))
    if len(seen) < 2:
        raise InputError(
            f"{request.key}: every row has the class {seen[0]!r}, and classifying takes two or "
            "more. In an image folder, the class folders must lie directly under it."
        )
    if len(seen) > shards.MAX_CLASSES:
        raise shards.too_many_classes()
    is_sure = (contents.row.label or LABEL) in map(plain_name, request.data.categories)
    lists = [name for name in seen if _LIST.fullmatch(name)]
    if len(lists) > len(seen) / 2 and not any(map(_INTERVAL.fullmatch, seen)) and not is_sure:
        raise InputError(
            f"data.label: holds lists such as {lists[-1]:.60}, and a row can have only one class. "
            "Several tags a row are not supported: train a model for each tag, on a yes/no column."
        )
    if contents.row.label and len(seen) > 20 and not is_sure:
        numbers = columns.numeric_labels(pa.table({LABEL: [s.replace(",", ".") for s in seen]}))
        are_rare = len(seen) > labels["train"].total() / 5
        if np.isfinite(numbers).mean() > 0.9 and (are_rare or (numbers % 1 > 0).mean() > 0.5):
            raise InputError(
                f"task: {contents.row.label} holds {len(seen):,} different numbers, which look "
                "like amounts and not like classes. Set task to regress, or list it in "
                "data.categories."
            )
    classes = contents.classes or _merged(
        sum(labels.values(), Counter[str]()), is_sure, contents.row.label
    )
    tested, taught = (set(map(plain_label, labels.get(split, ()))) for split in ("test", "train"))
    if tested and not tested & taught:
        raise InputError(
            f"{request.key}: {untaught(labels, classes)[0]}. Name the classes the same in every "
            "split."
        )
    if len(classes) < 2:
        raise InputError(
            f"{request.key}: every row has the class {classes[0]!r}, in some spelling."
        )
    return classes


def _merged(counts: Counter[str], keeps_apart: bool, label: str) -> tuple[str, ...]:
    """A class that has several spellings takes the commonest."""
    spellings = defaultdict[str, list[str]](list)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spellings[name if keeps_apart else plain_label(name)].append(name)
    for alike in spellings.values():
        if len(alike) > 1 and case_may_matter(alike):
            raise InputError(
                f"data.label: {alike[0]!r:.80} and {alike[1]!r:.80} may be one class or two. To "
                "merge them, spell them alike in the source. To keep them apart, list "
                f"{label or LABEL} in data.categories."
            )
    return tuple(sorted(alike[0] for alike in spellings.values()))


def untaught(labels: Mapping[str, Counter[str]], classes: Sequence[str]) -> list[str]:
    """Return a warning, if some classes have no row to train on."""
    taught, seen = (
        set(map(plain_label, known))
        for known in (labels.get("train", ()), set().union(*labels.values()))
    )
    seen -= taught
    names = [name for name in classes if plain_label(name) in seen][:NAMED_CLASSES]
    return [f"no row to train on has the class {', '.join(map(repr, names))}"] if names else []

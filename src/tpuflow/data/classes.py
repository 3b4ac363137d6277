"""What the labels say of classes and tags: their names, their shares, and which are rare."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core import columns
from tpuflow.core.errors import InputError
from tpuflow.core.schema import LABEL, WEIGHT
from tpuflow.core.spellings import case_may_matter, plain_label
from tpuflow.data import shards
from tpuflow.data.formats.contract import plain_name
from tpuflow.data.sources.contract import Contents, Request
from tpuflow.models.contracts import MAX_LISTED
from tpuflow.models.tasks.options import has_rare_class

MAX_TAGS = 10_000
NAMED_CLASSES = 10
_INTERVAL = re.compile(r"\([^'\"]*\]|\[[^'\"]*\)|\[\d+-\d+\]")
_LIST = re.compile(r"""\[([^\[\]()]*)\]|\{['"].*\}|\(['"].*\)""", re.DOTALL)


def learn(
    request: Request,
    contents: Contents,
    labels: Mapping[str, Counter[str]],
    sample: pa.Table,
    rows: int,
) -> dict[str, object]:
    """Return fields of the preprocessing. `rows` are those of train."""
    names = (_tags if request.learns_tags else _classes)(request, contents, labels)
    counts: Mapping[str, float] = labels["train"]
    if WEIGHT in sample.column_names and (total := pc.sum(sample[WEIGHT]).as_py()):
        # A class that the sample has missed is rare whatever its weight.
        weighed = _weights(sample, request.learns_tags)
        counts = dict(counts) | {name: rows * it / total for name, it in weighed.items()}
    shares = {name: float(f"{it / rows:.6g}") for name, it in _by_class(counts, names).items()}
    metric = ""
    if request.learns_tags and len(names) <= MAX_LISTED:
        metric = "pr_auc"
    elif not request.learns_tags and has_rare_class(shares):
        is_everywhere = all(all(_by_class(it, names).values()) for it in labels.values())
        metric = "pr_auc" if len(names) == 2 and is_everywhere else "macro_f1"
    is_needed = request.learns_tags or len(names) <= MAX_LISTED
    return {"classes": names, "shares": shares if is_needed else {}, "metric": metric * is_needed}


def _weights(sample: pa.Table, are_tags: bool) -> dict[str, float]:
    labels, weights = sample[LABEL], sample[WEIGHT]
    if are_tags:
        lists = columns.tag_lists(labels)
        labels, weights = lists.flatten(), weights.take(pc.list_parent_indices(lists))
    sums = pa.table({LABEL: labels, WEIGHT: weights}).group_by(LABEL, use_threads=False)
    return dict(zip(*sums.aggregate([(WEIGHT, "sum")]).to_pydict().values(), strict=True))


def _by_class(counts: Mapping[str, float], names: Sequence[str]) -> dict[str, float]:
    found, by_spelling = dict.fromkeys(names, 0.0), {plain_label(name): name for name in names}
    for spelled, count in counts.items():
        found[spelled if spelled in found else by_spelling[plain_label(spelled)]] += count
    return found


def _tags(
    request: Request, contents: Contents, labels: Mapping[str, Counter[str]]
) -> tuple[str, ...]:
    counts = sum(labels.values(), Counter[str]())
    if request.labels:
        return request.labels
    if not labels.get("train"):
        raise InputError("data.label: no row to train on has a tag. Name the column with the tags.")
    if len(counts) > MAX_TAGS:
        raise InputError(
            f"data.label: has {len(counts):,} tags, and the limit is {MAX_TAGS:,}. Check "
            "task_options.separator, or leave out the rarest."
        )
    if set(map(plain_label, counts)) <= {"0", "1"}:
        raise InputError(
            "data.label: holds only 0 and 1. Write the tags' names, or list a column for each tag."
        )
    is_sure = (contents.row.label or LABEL) in map(plain_name, request.data.categories)
    return contents.classes or _merged(counts, is_sure, contents.row.label)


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
            "Set task to tag."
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

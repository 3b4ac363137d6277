"""A TFDS dataset: a catalogue name, a user's builder or a prepared folder."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import fingerprint
from tpuflow.core.schema import Schema, TableSchema
from tpuflow.data import images
from tpuflow.data.formats.contract import plain_name
from tpuflow.data.sources import tfds_builders
from tpuflow.data.sources.contract import Contents, InputSplit, Part, Request, Row
from tpuflow.data.sources.tfds_examples import Examples, declared_in, readable_leaves
from tpuflow.data.sources.tfds_features import Features, are_arrays, spelled_out
from tpuflow.data.sources.tfds_records import READERS, read_records
from tpuflow.data.splitting.names import USUAL_NAMES
from tpuflow.runs.dataset import UNSPLIT


class Span(NamedTuple):
    """Consecutive rows of one file."""

    file: str
    skip: int
    take: int
    tfds_split: str
    first: int  # the index of the first row in its TFDS split


def snapshot(request: Request) -> str:
    return tfds_builders.snapshot(request)


def contents(request: Request, snapshot: str, wanted: Schema | None) -> Contents:
    request.refuse_file_settings("TFDS")
    info, folder = tfds_builders.prepared(request, snapshot)
    file_format = info.file_format.value if info.file_format else "tfrecord"
    if file_format not in READERS:
        raise InputError(
            f"{request.key}: cannot read {file_format} files. Generate the dataset as one of: "
            f"{', '.join(READERS)}."
        )
    spans = [
        (split, span)
        for split, expression in _expressions(request, list(info.splits)).items()
        for span in _spans(info, _key(split), expression)
    ]
    _refuse_overlap(spans)

    def records(span: Span) -> Iterator[bytes]:
        return read_records(storage.join(folder, span.file), file_format, span.skip, span.take)

    if not are_arrays(request, info, wanted):
        return _of_records(request, snapshot, info, spans, records, wanted)
    features = Features(request, info, wanted)
    row = features.schema(list(itertools.islice(records(spans[0][1]), images.SAMPLE)), wanted)

    depth = images.depth_for(request, {})

    def read(span: Span) -> Iterator[Row]:
        for index, record in enumerate(records(span), span.first):
            yield features.row(record, f"{span.tfds_split}:{index}", row, depth)

    parts = [
        Part(
            fingerprint(snapshot, features.choice, span.tfds_split, span.first, span.take, depth),
            split,
            span.take * row.row_bytes,
            functools.partial(read, span),
        )
        for split, span in spans
    ]
    if {"validation", "test"} <= {split for split, _ in spans}:
        request.refuse_idle_time()
    group, time, weight, _ = features.roles
    return Contents(
        row,
        parts,
        features.classes,
        table=TableSchema(pixels=depth.spans),
        key_kind="group" if group else "name" if request.data.id else "cells",
        group=group,
        time=time,
        weight=weight,
    )


def _of_records(
    request: Request,
    snapshot: str,
    info: Any,
    spans: list[tuple[str, Span]],
    records: Callable[[Span], Iterator[bytes]],
    wanted: Schema | None,
) -> Contents:
    leaves, unread = readable_leaves(info)
    declared, data = declared_in(info, leaves), request.data
    if not request.has_labels and request.processor.is_tabular:
        others = [*declared.others, *filter(None, [declared.label])]
        declared = declared._replace(label="", others=others)
    labels = set(map(plain_name, request.labels))
    declared = declared._replace(others=[n for n in declared.others if plain_name(n) not in labels])
    grouped = {key: tuple(spelled_out(getattr(data, key), leaves)) for key in ("input", "ignore")}
    data = request.processor.with_declared(data.model_copy(update=grouped), declared)
    divided = dict[str, list[list[InputSplit]]]()
    for split, span in spans:
        whole = info.splits[span.tfds_split]
        size = whole.num_bytes * span.take // whole.num_examples
        read = functools.partial(records, span)
        examples = Examples(span.tfds_split, (snapshot, span), size, span.first, read, leaves)
        divided.setdefault(split, []).append([examples])
    found = request.processor.contents(replace(request, data=data), divided, wanted)
    label = next((it for n, it in leaves.items() if plain_name(n) == found.row.label), None)
    return replace(
        found,
        classes=tuple(getattr(label, "names", ())) if getattr(label, "num_classes", 0) else (),
        left_out={**found.left_out, **dict.fromkeys(unread, "needs TensorFlow to be read")},
    )


def _key(split: str) -> str:
    return "predict.split" if split == UNSPLIT else f"data.splits.{split}"


def _expressions(request: Request, offered: list[str]) -> dict[str, str]:
    """Return the TFDS split expression, such as `train[:80%]`, for each of our splits."""
    if request.predicting:
        return {UNSPLIT: request.split or ("test" if "test" in offered else "+".join(offered))}
    chosen = {split: expression for split, expression in request.data.splits if expression}
    spoken_for = set(re.findall(r"[\w-]+", " ".join(chosen.values())))
    free = [name for name in offered if name not in spoken_for and "all" not in spoken_for]
    for split, _ in request.data.splits:
        usual = [name for name in USUAL_NAMES[split] if name in free]
        if usual and split not in chosen:
            chosen[split] = usual[0]
    if not chosen.keys() - {"test"} and len(offered) == len(free) == 1:
        return {"train": offered[0]}
    if "train" not in chosen:
        raise InputError(f"data.splits.train: name the rows to train on, of {', '.join(offered)}.")
    return {split: chosen[split] for split, _ in request.data.splits if split in chosen}


def _spans(info: Any, key: str, expression: str) -> list[Span]:
    starts = {}
    for name, split in info.splits.items():
        start = 0
        for file in split.file_instructions:
            starts[file.filename] = name, start
            start += file.take
    try:
        files = info.splits[expression].file_instructions
    except (KeyError, ValueError, AssertionError):
        raise InputError(
            f"{key}: {expression!r:.80} is no split or slice of this dataset. Write one such as "
            f"train[:80%], from the splits {', '.join(info.splits)}."
        ) from None
    spans = [
        Span(f.basename(), f.skip, f.take, starts[f.filename][0], starts[f.filename][1] + f.skip)
        for f in files
        if f.take
    ]
    if not spans:
        raise InputError(f"{key}: {expression!r} holds no rows. Choose a larger slice.")
    return spans


def _refuse_overlap(spans: list[tuple[str, Span]]) -> None:
    ordered = sorted(spans, key=lambda item: (item[1].tfds_split, item[1].first))
    for (one, before), (other, after) in itertools.pairwise(ordered):
        if before.tfds_split == after.tfds_split and after.first < before.first + before.take:
            raise InputError(
                f"{_key(other)}: row {after.first} of {after.tfds_split} is also in {_key(one)}. "
                "Choose slices that do not overlap."
            )

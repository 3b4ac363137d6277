"""Notes the rows that a model is trained on, and finds them again in other data."""

import posixpath
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tpuflow.config import locations
from tpuflow.core import columns, storage
from tpuflow.core.layout import Layout
from tpuflow.core.progress import Progress
from tpuflow.core.schema import CONTENT, DIGEST, KEY, NO_TARGET, TEXT, Schema, input_column
from tpuflow.data.blocks import Blocks
from tpuflow.data.seen import Seen
from tpuflow.data.splitting.key_files import keys_in
from tpuflow.data.splitting.keys import hash_of
from tpuflow.runs import reuse
from tpuflow.runs.artifacts import Run
from tpuflow.runs.claims import CLAIMS_FOLDER
from tpuflow.runs.dataset import Dataset, are_whole, dataset_uri
from tpuflow.runs.registry import MODEL_FILE, SEEN_FILE, ModelManifest

TOKENS = "tokens"  # what a document of 0.1.0 is known by, since its shards have no keys
Marks = dict[str, np.ndarray]  # some rows' hashes, by their kind


def seen_by(uri: str) -> Seen:
    """Of a stored model. One of 0.1.0 has no record, but its dataset may still be there."""
    unrecorded = list[tuple[Layout, ModelManifest]]()
    while (manifest := _manifest(uri)) and not manifest.seen and manifest.run_id:
        if any(manifest == earlier for _, earlier in unrecorded):
            break
        unrecorded.append((Layout(uri.rsplit("/", 3)[0]), manifest))
        named = manifest.lineage.init_from  # in a storage that may have moved since
        beside = storage.join(posixpath.dirname(uri), posixpath.basename(named))
        uri = beside if named and _manifest(beside) else named
    seen = Seen()
    if manifest and manifest.seen:
        seen = Seen.read(storage.join(uri, SEEN_FILE), manifest.seen)
    elif not manifest and uri and not uri.startswith(locations.HUB):
        seen.is_complete = storage.is_file(storage.join(uri, "config.json"))
    for layout, manifest in unrecorded:
        _add_training(seen, layout, manifest)
    return seen


def seen_in(run: Run, manifest: ModelManifest) -> Seen:
    """Of a model that this run has trained."""
    pretrained = run.pretrained
    seen = seen_by(pretrained.location) if pretrained and pretrained.format == "tpuflow" else Seen()
    _add_training(seen, run.layout, manifest)
    return seen


def met_before(seen: Seen, layout: Layout, dataset: Dataset, *splits: str) -> np.ndarray:
    """Return the keys or contents, sorted, that bar the rows of these splits which it has seen.

    `dataset` is as that model reads it. Where rows come in groups, one that was seen bars all.
    """
    if not seen.kinds or not dataset.splitting:
        return np.zeros(0, np.uint64)
    are_groups, units, hits = dataset.splitting.keys_are_groups, [], []
    for marks in (m for s in splits for m in _marks(layout, dataset, s, TOKENS in seen.kinds)):
        is_copy = marks[CONTENT] != 0  # else it may well be like other rows by chance
        found = [seen.holds(marks[k]) & (is_copy | (k == KEY)) for k in seen.kinds & marks.keys()]
        is_seen = np.any([np.zeros(len(is_copy), bool), *found], 0)
        unit = np.where(is_copy & (not are_groups), marks[CONTENT], marks[KEY])
        kept = is_seen | bool(are_groups and seen.false_share)
        units.append(unit[kept])
        hits.append(is_seen[kept])
    if not units:
        return np.zeros(0, np.uint64)
    distinct, which, sizes = np.unique(
        np.concatenate(units), return_inverse=True, return_counts=True
    )
    # In a large group, a filter's false hits alone must not count.
    false = sizes * min(1, seen.false_share * len(seen.kinds))
    counts = np.bincount(which, np.concatenate(hits), len(distinct))
    return distinct[(counts > false + 4 * np.sqrt(false)) | (counts == sizes)]


def _manifest(uri: str) -> ModelManifest | None:
    is_place = uri and not uri.startswith(locations.HUB)
    return reuse.find(ModelManifest, storage.join(uri, MODEL_FILE)) if is_place else None


def _add_training(seen: Seen, layout: Layout, manifest: ModelManifest) -> None:
    """Where the model does not name its dataset, all count that its run may have trained on."""
    run, lineage = reuse.find(Run, layout.run(manifest.run_id, "run.json")), manifest.lineage
    is_its_run = run and run.data_snapshot == lineage.data
    names = storage.children(layout.run(manifest.run_id, CLAIMS_FOLDER)) if is_its_run else []
    names = [lineage.dataset] if lineage.dataset else names
    found = filter(None, (reuse.find(Dataset, dataset_uri(layout, name)) for name in names))
    row = manifest.spec.preprocessing.row
    fitting = [
        candidate
        for candidate in found
        if candidate.rows("train") and candidate.preprocessing.row == row
    ]
    whole = [
        candidate
        for candidate in fitting
        if candidate.splitting or are_whole(layout, candidate.splits["train"])
    ]
    seen.is_complete &= bool(whole) and len(whole) == len(fitting)
    for dataset in whole:
        _add_rows(seen, layout, dataset)


def _add_rows(seen: Seen, layout: Layout, dataset: Dataset) -> None:
    # A table's content would change with each column that a later model reads.
    is_plain = dataset.preprocessing.row.is_plain
    for marks in _marks(layout, dataset, "train", not dataset.splitting):
        if not dataset.splitting:
            for kind, hashes in marks.items():
                seen.add(kind, hashes)
            continue
        is_copy, kind = marks[CONTENT] != 0, DIGEST if is_plain else CONTENT
        seen.add(kind, marks[kind][is_copy])
        seen.add(KEY, marks[KEY][~is_copy | dataset.splitting.has_group])


def _marks(layout: Layout, dataset: Dataset, split: str, with_tokens: bool) -> Iterator[Marks]:
    shards, row = dataset.splits.get(split, ()), dataset.preprocessing.row
    keys, blocks = [KEY, CONTENT] if dataset.splitting else [], Blocks(layout, shards)
    if dataset.counts:  # a packed row's own keys leave out the passages that were joined
        for shard in shards if keys else ():
            shard_keys = keys_in(layout, shard, split)
            yield {KEY: shard_keys.key, CONTENT: shard_keys.content}
        if not with_tokens:
            return
    meter = Progress(f"noting the rows of {split}", blocks.rows)
    for rows in blocks.by_shard([*keys, input_column(TEXT) if dataset.counts else DIGEST]):
        if dataset.counts:
            lists = {name: rows[name].combine_chunks().flatten().to_numpy() for name in keys}
            yield lists | {TOKENS: _of_documents(rows, row)}
        else:
            yield {name: rows[name].to_numpy() for name in rows.column_names}
        meter.advance(len(rows))


def _of_documents(rows: pa.Table, row: Schema) -> np.ndarray:
    """Hash each document's tokens, up to the last that is learnt from."""
    hashes = []
    for planes in columns.to_numpy(rows, TEXT, row.inputs[TEXT]):
        for number in range(1, planes[-1].max() + 1):
            tokens, targets = planes[:2, planes[-1] == number]
            end = 1 + np.flatnonzero(targets != NO_TARGET).max(initial=-1)
            hashes.append(hash_of(tokens[: end or None].tobytes()))
    return np.array(hashes, np.uint64)

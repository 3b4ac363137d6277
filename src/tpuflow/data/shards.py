"""Prepares one part of a source: a shard for each split that its rows fall in."""

import contextlib
import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, BinaryIO, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.config.settings import SPLITS
from tpuflow.core import storage
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import Manifest
from tpuflow.core.schema import BETWEEN, CONTENT, ERROR, ID, KEY, LABEL, WEIGHT, Schema
from tpuflow.data.shard_writer import BLOCK_BYTES, ShardWriter
from tpuflow.data.sources.contract import Facts, Part, Request, Row, Rows, join_facts
from tpuflow.data.splitting.key_files import KEYS_FILE, write_keys
from tpuflow.data.splitting.keys import Keys
from tpuflow.data.splitting.rule import LEFT_OUT, Moves, SplitRule, Splitter
from tpuflow.runs import reuse
from tpuflow.runs.dataset import UNSPLIT, Shard, are_whole
from tpuflow.runs.reuse import Stamp

REJECTED_FILE = "rejected.jsonl"
NAMED_REJECTS = 10
MAX_CLASSES, MAX_LOST_LABELS = 1_000_000, 1000
SINGLE_ROWS = 256  # that are given their splits at once
_NO_LABEL = "it has no label"


class PreparedPart(Manifest):
    FORMAT = "part"

    shards: dict[str, Shard]
    labels: dict[str, dict[str, int]]  # counts, by split
    counts: dict[str, dict[str, int]]  # by split, of what packed rows hold
    used: int  # rows of the source
    rejected: int
    lost_bytes: int
    named: tuple[tuple[str, str], ...]  # the id and reason of the first few that were rejected
    lost_labels: dict[str, int] = {}  # how many of those each class has
    facts: Facts = {}
    keys: Stamp | None = None
    left_out: int = 0  # of validation and test, since training has met them
    unlearnt: int = 0
    weights: dict[str, float] = {}  # their sums, by split


@dataclass(frozen=True)
class Assignment:
    """A part, with all that decides its shards."""

    request: Request
    part: Part
    row: Schema
    kept: pa.Schema
    rule: SplitRule
    is_weighted: bool = False
    moves: Moves = Moves()

    @property
    def name(self) -> str:
        asked = self.request
        labels = asked.learns_numbers, asked.learns_tags, asked.has_labels
        how = self.row, str(self.kept), self.rule, labels
        return reuse.data_key(self.part.fingerprint, how, self.moves.digest)

    def uri(self, file: str = "manifest.json") -> str:
        return self.request.layout.shards(self.name, file)

    def is_done(self) -> bool:
        part, layout = reuse.find(PreparedPart, self.uri()), self.request.layout
        if not part or (part.rejected and not storage.is_file(self.uri(REJECTED_FILE))):
            return False
        if part.keys and not part.keys.holds_for(self.uri(KEYS_FILE)):
            return False
        return are_whole(layout, part.shards.values())


def prepare_part(assignment: Assignment, advance: Callable[[int], None]) -> None:
    with contextlib.ExitStack() as files:
        sorter = _Sorter(assignment, files)
        request, read = assignment.request, assignment.part.read()
        rows = request.processor.packed(request, assignment.row, read, sorter.place, sorter.facts)
        for found in rows:
            join_facts(sorter.facts, found.facts)
            if isinstance(found, Rows):
                sorter.extend(found)
            else:
                sorter.add(found)
            advance(len(found.table) if isinstance(found, Rows) else 1)
        sorter.store().write(assignment.uri())


class _Sorter:
    """Sends each row to its split's shard or to the rejected. A row to predict stays, with both."""

    def __init__(self, assignment: Assignment, files: contextlib.ExitStack) -> None:
        self._assignment, self._files = assignment, files
        self._splitter, self._single = Splitter(assignment.rule, assignment.moves), list[Row]()
        self._weights = defaultdict[str, float](float)
        self._predicting = assignment.rule.given == UNSPLIT
        self._needs_label = assignment.request.has_labels and not self._predicting
        self._counts_classes = self._needs_label and not assignment.request.learns_numbers
        self._has_tags = assignment.request.learns_tags
        self._writers: dict[str, ShardWriter] = {}
        self._labels = defaultdict[str, Counter[str]](Counter)
        self._held = defaultdict[str, Counter[str]](Counter)
        self._list, self._named = self._file(), list[tuple[str, str]]()
        self._used = self._rejected = self._lost_bytes = self._unlearnt = 0
        self._lost_labels, self.facts = Counter[str](), Facts()

    def place(self, keys: Keys) -> tuple[Keys, list[str | None]]:
        """Return the keys to store, and each row's split, or None for one that is left out."""
        if self._predicting:
            return keys, [UNSPLIT] * len(keys.key)
        keys, splits = self._splitter.place(keys)
        return keys, [(*SPLITS, None)[split] for split in splits.tolist()]

    def add(self, row: Row) -> None:
        if row.is_unlearnt or row.only_tells:
            self._unlearnt += row.is_unlearnt
        elif problem := row.error or (self._needs_label and row.label is None and _NO_LABEL):
            self._reject(row.id, problem, row.label)
            self._lost_bytes += row.lost_bytes
            if self._predicting:
                self._writer(UNSPLIT).add(row)
        elif row.split or self._predicting:
            self._keep(row, row.split or UNSPLIT)
        else:
            self._single.append(row)
            if len(self._single) == SINGLE_ROWS or self._is_large:
                self._place_single()

    @property
    def _is_large(self) -> bool:
        return len(self._single) * self._assignment.row.row_bytes > BLOCK_BYTES

    def _place_single(self) -> None:
        rows, self._single = self._single, []
        if not rows:
            return
        keys, splits = self.place(Keys.of(row.key for row in rows))
        for row, key, split in zip(rows, keys.each(), splits, strict=True):
            if split:
                self._keep(dataclasses.replace(row, key=key), split)

    def _keep(self, row: Row, split: str) -> None:
        self._used += row.counts.get("documents", 0) if row.counts else 1
        self._weights[split] += row.weight
        if row.counts:
            self._held[split].update(row.counts)
        if row.label is not None and self._counts_classes:
            self._labels[split].update(self._classes_in(row.label))
        self._writer(split).add(row)

    def extend(self, rows: Rows) -> None:
        table, errors = rows.table, rows.table[ERROR]
        if self._needs_label:
            errors = pc.coalesce(errors, pc.if_else(table[LABEL].is_null(), _NO_LABEL, None))
        good = errors.is_null().to_numpy()
        if not good.all():
            bad = (values.filter(~good).to_pylist() for values in (table[ID], errors, table[LABEL]))
            for row_id, why, label in zip(*bad, strict=True):
                self._reject(row_id, why, label)
        self._used += int(good.sum())
        if len(self._labels.get("train", ())) > MAX_CLASSES:
            raise too_many_classes()
        if self._predicting:
            return self._writer(UNSPLIT).extend(table) if len(table) else None
        keys, splits = self._splitter.place(rows.keys.take(good))
        table = table if good.all() else table.filter(good)
        table = table.append_column(KEY, [keys.key]).append_column(CONTENT, [keys.content])
        for number, split in enumerate(SPLITS):
            if len(in_split := table.filter(splits == number)):
                self._writer(split).extend(in_split)
                is_weighted = self._assignment.is_weighted
                self._weights[split] += (
                    pc.sum(in_split[WEIGHT]).as_py() if is_weighted else len(in_split)
                )
                for found in (
                    pc.value_counts(in_split[LABEL]).to_pylist() if self._counts_classes else ()
                ):
                    names = self._classes_in(found["values"])
                    self._labels[split].update(dict.fromkeys(names, found["counts"]))

    def _classes_in(self, label: str) -> list[str]:
        return list(filter(None, label.split(BETWEEN))) if self._has_tags else [label]

    def store(self) -> PreparedPart:
        layout, name = self._assignment.request.layout, self._assignment.name
        self._place_single()
        placed, rule = self._splitter.placed, self._assignment.rule
        if self._rejected:
            self._list.seek(0)
            storage.write(self._assignment.uri(REJECTED_FILE), cast(BinaryIO, self._list))
        return PreparedPart(
            shards={s: w.store(layout, f"{name}/{s}.parquet") for s, w in self._writers.items()},
            labels={split: dict(counts) for split, counts in self._labels.items()},
            counts={split: dict(counts) for split, counts in self._held.items()},
            used=self._used,
            rejected=self._rejected,
            lost_bytes=self._lost_bytes,
            named=tuple(self._named),
            lost_labels=dict(self._lost_labels.most_common(MAX_LOST_LABELS)),
            facts=self.facts,
            keys=None if self._predicting else write_keys(self._assignment.uri(KEYS_FILE), placed),
            left_out=sum(int(np.sum(splits[rule.keeps(k)] == LEFT_OUT)) for k, splits in placed),
            unlearnt=self._unlearnt,
            weights=dict(self._weights),
        )

    def _reject(self, row_id: str, why: str, label: str | None) -> None:
        if label is not None and self._counts_classes:
            self._lost_labels.update(name[:200] for name in self._classes_in(label))
        why = why.encode(errors="backslashreplace").decode()
        self._rejected += 1
        self._named += [(row_id, why)] if len(self._named) < NAMED_REJECTS else []
        self._list.write(json.dumps({ID: row_id, ERROR: why}).encode() + b"\n")

    def _writer(self, split: str) -> ShardWriter:
        if split not in self._writers:
            assignment, hashes = self._assignment, pa.uint64()
            hashes = pa.list_(hashes) if assignment.row.is_packed else hashes
            fields = {} if self._predicting else {KEY: hashes, CONTENT: hashes}
            fields |= {WEIGHT: pa.float32()} if assignment.is_weighted else {}
            writer = ShardWriter(self._file(), assignment.row, assignment.kept, pa.schema(fields))
            self._files.callback(writer.close)
            self._writers[split] = writer
        return self._writers[split]

    def _file(self) -> IO[bytes]:
        return self._files.enter_context(storage.draft_for(self._assignment.uri()))


def too_many_classes() -> InputError:
    return InputError(
        f"data.label: has over {MAX_CLASSES:,} classes. Name another, or set task to regress."
    )

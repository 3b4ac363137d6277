"""From a snapshot of a source to a prepared dataset."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tpuflow.core import progress, storage
from tpuflow.core.errors import InputError
from tpuflow.core.schema import IDS, Preprocessing, Schema
from tpuflow.core.storage import memory
from tpuflow.data import process_pool
from tpuflow.data.blocks import Blocks
from tpuflow.data.card import how_split, repeated_id, strange_columns
from tpuflow.data.classes import untaught
from tpuflow.data.id_lookups import whole_lookups
from tpuflow.data.prefetch import read_ahead
from tpuflow.data.processors.contract import Prepared
from tpuflow.data.shards import NAMED_REJECTS, REJECTED_FILE, Assignment, PreparedPart
from tpuflow.data.sources import source_for
from tpuflow.data.sources.contract import EMPTY, Contents, Facts, Part, Request, join_facts
from tpuflow.data.splitting.key_files import KEYS_FILE, read_keys
from tpuflow.data.splitting.keys import among
from tpuflow.data.splitting.repeats import repeat_by_chance
from tpuflow.data.splitting.rule import Moves, SplitRule, split_rule
from tpuflow.data.splitting.settling import Draft, settle
from tpuflow.data.splitting.windowing import windowed
from tpuflow.data.table import times
from tpuflow.data.table.fitting import table_of
from tpuflow.runs import reuse
from tpuflow.runs.dataset import UNSPLIT, Card, Dataset, Shard, Splitting, are_whole, dataset_uri

SKETCHED_PARTS = 4
# Settings under `data` that change no row, or only through what the files that they name hold.
UNREAD_BY_NAME = {"source", "mixture", "chat_template", "manual_dir", "drift"}


@dataclass(frozen=True)
class DatasetOrder:
    """A dataset that is asked for."""

    request: Request
    snapshot: str
    model: Preprocessing | None  # with the rows that an existing model reads; else the source says
    begun_on: str = ""  # the name of a dataset that another version of tpuflow has prepared
    barred: Moves = Moves()  # with the rows that may be in train alone

    @property
    def name(self) -> str:
        asked = self.request
        choices = asked.data.model_dump(exclude=UNREAD_BY_NAME)
        how = (
            asked.tokenizer,
            asked.split,
            (asked.learns_numbers, asked.learns_tags, asked.labels, asked.separator),
            (asked.kept, asked.sliced),
            asked.seen,
            asked.window,
        )
        wanted = self.model and (self.model.row, table_of(self.model), self.model.vocabularies)
        reading = asked.processor.identity, asked.partitions, asked.longest, asked.framing
        reading += asked.has_labels, asked.like, asked.liked_above, self.barred.digest  # type: ignore[assignment]
        return self.begun_on or reuse.data_key(self.snapshot, choices, how, reading, wanted)

    @property
    def uri(self) -> str:
        return dataset_uri(self.request.layout, self.name)

    def found(self) -> Dataset | None:
        return reuse.find(Dataset, self.uri)

    def is_done(self) -> bool:
        """Whether all of it is there, as it was written."""
        if not (dataset := self.found()):
            return False
        layout, lookups = self.request.layout, dataset.preprocessing.lookups
        shards = (shard for of_split in dataset.splits.values() for shard in of_split)
        return are_whole(layout, shards) and bool(not lookups or whole_lookups(layout, lookups))

    def open(self, facts: Facts | None = None) -> tuple[Contents, list[Assignment]]:
        table, wanted = (table_of(self.model), self.model.row) if self.model else (None, None)
        request = replace(self.request, is_for_a_model=bool(wanted), table=table, facts=facts)
        contents = source_for(request).contents(request, self.snapshot, wanted)
        for key in request.carried.values() if contents.parts and not contents.kept.names else ():
            raise InputError(f"{key}: only tables and prompts have columns to name. Remove it.")
        given = {(part.source, part.split) for part in contents.parts}

        def assignment(part: Part) -> Assignment:
            offered = {split for source, split in given if source in (part.source, None)}
            rule = split_rule(part.split, offered, request.data, contents.key_kind, by_time)
            rule = rule.model_copy(update={"numbers_repeats": contents.numbers_repeats})
            return Assignment(request, part, contents.row, contents.kept, rule, is_weighted)

        by_time, is_weighted = bool(contents.time), bool(contents.weight)
        return contents, list(map(assignment, contents.parts))


@dataclass
class _Totals:
    splits: dict[str, list[Shard]] = field(default_factory=lambda: defaultdict(list))
    labels: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    counts: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    sums: Counter[str] = field(default_factory=Counter)
    named: list[tuple[str, str]] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)  # of rejected rows
    lost_labels: Counter[str] = field(default_factory=Counter)
    facts: Facts = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, assignment: Assignment, part: PreparedPart) -> None:
        for split, shard in part.shards.items():
            self.splits[split].append(shard.model_copy(update={"source": assignment.part.source}))
        for totals, of_part in ((self.labels, part.labels), (self.counts, part.counts)):
            for split, counts in of_part.items():
                totals[split].update(counts)
        self.sums.update(used=part.used, rejected=part.rejected, lost_bytes=part.lost_bytes)
        self.lost_labels.update(part.lost_labels)
        join_facts(self.facts, part.facts)
        self.sums.update(size=assignment.part.size, left_out=part.left_out, unlearnt=part.unlearnt)
        for split, weight in part.weights.items():
            self.weights[split] += weight
        self.named = [*self.named, *part.named][:NAMED_REJECTS]
        self.lists += [assignment.uri(REJECTED_FILE)] if part.rejected else []

    @property
    def shards(self) -> list[Shard]:
        return [shard for of_split in self.splits.values() for shard in of_split]

    @property
    def named_rejects(self) -> str:
        return "".join(f"\n  {row_id}: {why}" for row_id, why in self.named)


def prepare_dataset(order: DatasetOrder) -> bool:
    """Return whether it had to be made."""
    if order.is_done():
        return False
    request, (contents, drafts, totals) = order.request, _drafted(order)
    warnings, splitting = list(contents.warnings), None
    span = ""
    if empty := sorted(totals.facts.get(EMPTY, ())):
        warnings.append(f"{request.key}: there is no row in {', '.join(empty):.1000}")
    if totals.lists:
        uri = request.layout.dataset(order.name, REJECTED_FILE)
        warnings.append(_report_rejected(request, totals, uri))
        _refuse_lost_classes(request, totals)
    if not request.predicting:
        _refuse_empty_splits(request, totals, ["train"] if contents.time else [])
        cut = windowed(_as_drafts(drafts), request.window, totals.facts.get(times.FACTS, {}))
        span, rows = cut.span, totals.sums["used"] - cut.earlier - cut.later
        if cut.later and request.window and not request.window.first:
            warnings.append(f"{cut.later:,} rows are after the run's date, and are left out")
        rules = zip(drafts, cut.rules, strict=True)
        assignments, splitting = _settled(
            order, contents, [(d, r) for d, r in rules if r], totals, rows
        )
        drafted = {draft.name for draft in drafts}
        changed = [found for found in assignments if found.name not in drafted]
        process_pool.prepare_parts(process_pool.missing(changed))
        totals = _totals(assignments)
        _refuse_empty_splits(request, totals, ["train", "test"])
        for number, it in enumerate(request.data.mixture):
            if not any(shard.source == number for shard in totals.splits["train"]):
                raise InputError(f"data.mixture: {it.source} has no row to train on. Remove it.")
        warnings += _of_rows_left_out(totals)
    elif not totals.splits and not request.allows_none:
        raise InputError(f"{request.key}: {request.location} holds no rows. Name other data.")
    preprocessing, card = _describe(request, contents, totals)
    warnings += untaught(totals.labels, preprocessing.classes)
    if order.model and request.predicting and totals.splits:
        warnings += strange_columns(order.model, Blocks(request.layout, totals.splits[UNSPLIT]))
    notes: dict[str, object] = {
        "left_out": dict(contents.left_out),
        "rejected": tuple(totals.named),
        "warnings": tuple(warnings),
        "splits": how_split(contents, splitting, request.window) if splitting else "",
    }
    if request.data.id and (shown := totals.splits.get(UNSPLIT) or totals.splits.get("test")):
        notes["repeated_id"] = repeated_id(Blocks(request.layout, shown))
    Dataset(
        preprocessing=preprocessing,
        splits={split: tuple(shards) for split, shards in totals.splits.items()},
        rejected=totals.sums["rejected"],
        ignored=contents.ignored,
        counts={split: dict(counts) for split, counts in totals.counts.items()},
        card=card.model_copy(update=notes),
        splitting=splitting,
        drafts=tuple(draft.name for draft in drafts),
        unlearnt=totals.sums["unlearnt"],
        span=span,
    ).write(order.uri)
    return True


def _drafted(
    order: DatasetOrder, chosen: Callable[[list[Assignment]], list[Assignment]] = list
) -> tuple[Contents, list[Assignment], _Totals]:
    """A sample decides how values are read. If the rest shows it wrong, they are read again."""
    (contents, assignments), facts = order.open(), Facts()
    assignments = chosen(assignments)
    while True:
        if 0 < len(missing := process_pool.missing(assignments)) < len(assignments):
            progress.note(
                f"Preparing {len(missing):,} of {len(assignments):,} parts, and reusing the rest"
            )
        process_pool.prepare_parts(missing)
        totals = _totals(assignments)
        if not join_facts(facts, totals.facts):
            return contents, assignments, totals
        names = [found.name for found in assignments]
        contents, assignments = order.open(facts)
        assignments = chosen(assignments)
        if [found.name for found in assignments] == names:
            return contents, assignments, totals
        progress.note("The source has shown more than its sample did, so it is read again")


def _settled(
    order: DatasetOrder,
    contents: Contents,
    drafts: list[tuple[Assignment, SplitRule]],
    totals: _Totals,
    rows: int,
) -> tuple[list[Assignment], Splitting]:
    """Return the parts with what each must know of the others."""
    request = order.request

    def by_chance() -> bool:
        if request.like or not request.processor.is_tabular or IDS in contents.row.inputs:
            return bool(request.like and request.like.by_chance)
        return repeat_by_chance(contents.row, Blocks(request.layout, totals.shards))

    def final(draft: Assignment, rule: SplitRule, moves: Moves) -> Assignment:
        if len(barred := order.barred.barred):
            keys = read_keys(draft.uri(KEYS_FILE))[0]
            group = np.unique(np.concatenate([keys.key, keys.content]))
            # The keys of rows that repeat by chance are not yet known.
            is_open = rule.by_chance or len(moves.common)
            moves = moves._replace(barred=barred if is_open else group[among(group, barred)])
        return replace(draft, rule=rule, moves=moves)

    has_ids = bool(request.data.id) and contents.key_kind == "name"
    found = [Draft(draft.uri(KEYS_FILE), rule) for draft, rule in drafts]
    settled = settle(found, rows, has_ids, contents.row.is_packed, by_chance)
    splitting = Splitting(
        compared=contents.compared,
        by_chance=settled.by_chance,
        keys_are_groups=settled.keys_are_groups,
        has_group=bool(contents.group),
    )
    return [
        final(d, *group) for (d, _), group in zip(drafts, settled.parts, strict=True)
    ], splitting


def _as_drafts(assignments: list[Assignment]) -> list[Draft]:
    return [Draft(found.uri(KEYS_FILE), found.rule) for found in assignments]


def _of_rows_left_out(totals: _Totals) -> list[str]:
    turns = sum(counts["unlearnt_turns"] for counts in totals.counts.values())
    counted = {
        "rows are left out of validation and test, because they, their copies or their groups "
        "were met in training": totals.sums["left_out"],
        "rows are marked as not to be learnt, and are left out": totals.sums["unlearnt"],
        "turns are marked as not to be learnt, and are only read": turns,
    }
    return [f"{count:,} {what}" for what, count in counted.items() if count]


def sketch(order: DatasetOrder) -> tuple[Preprocessing, int]:
    """What the dataset will be like, and about how many rows train will have, from a few of its
    parts. A later run reuses those."""
    if dataset := order.found():
        return dataset.preprocessing, dataset.rows("train")
    request, (contents, assignments) = order.request, order.open()
    some = [a for a in assignments if a.part.split not in ("validation", "test")] or assignments
    totals, size = _of_a_few(some)
    if not (shards := totals.shards):
        _refuse_empty_splits(request, totals, ["train"])
    trained = Blocks(request.layout, totals.splits["train"]).rows
    trained = trained * size // max(1, totals.sums["size"])
    if not request.processor.is_tabular:
        row = order.open(totals.facts)[0].row
        return Preprocessing(row=row, classes=()), trained * contents.row.length // row.length
    labels = sum(totals.labels.values(), Counter(contents.classes))
    prepared = Prepared({"train": Blocks(request.layout, shards)}, {"train": labels}, {})
    return request.processor.fit(request, contents, prepared)[0], trained


def sampled(order: DatasetOrder) -> tuple[list[Shard], float]:
    """Prepare a few parts. Return their shards, and how many times as much there is in all."""
    totals, size = _of_a_few(order.open()[1])
    return totals.shards, size / max(1, totals.sums["size"])


def _of_a_few(assignments: list[Assignment]) -> tuple[_Totals, int]:
    """Prepare some from all over. Return their totals, and the size of all."""
    some = assignments[:: -(-len(assignments) // SKETCHED_PARTS) or 1]
    process_pool.prepare_parts(process_pool.missing(some))
    return _totals(some), max(1, sum(it.part.size for it in assignments))


def first_parts(
    order: DatasetOrder, rows: int
) -> tuple[Schema, dict[str, list[Shard]], list[tuple[str, str]]]:
    """Prepare the first parts of each source and split, until they hold so many rows or all."""
    count, total = 1, 0

    def first(assignments: list[Assignment]) -> list[Assignment]:
        nonlocal total
        alike, total = defaultdict[object, list[Assignment]](list), len(assignments)
        for found in assignments:
            alike[found.part.source, found.part.split].append(found)
        return [found for some in alike.values() for found in some[:count]]

    while True:
        contents, chosen, totals = _drafted(order, first)
        if totals.sums["used"] >= rows or len(chosen) == total:
            break
        count *= 4
    for text in _of_rows_left_out(totals):
        progress.warn(text)
    if (rejected := totals.sums["rejected"]) > len(totals.named):
        progress.warn(f"{rejected:,} rows are rejected, and only the first are named")
    return contents.row, totals.splits, totals.named


def _totals(assignments: Sequence[Assignment]) -> _Totals:
    totals, parts = _Totals(), read_ahead(lambda it: PreparedPart.read(it.uri()), assignments)
    for assignment, part in zip(assignments, parts, strict=True):
        totals.add(assignment, part)
    return totals


def _describe(request: Request, contents: Contents, totals: _Totals) -> tuple[Preprocessing, Card]:
    if request.predicting:
        return Preprocessing(row=contents.row, classes=(), table=contents.table), Card()
    splits = {split: Blocks(request.layout, shards) for split, shards in totals.splits.items()}
    return request.processor.fit(request, contents, Prepared(splits, totals.labels, totals.counts))


def _report_rejected(request: Request, totals: _Totals, uri: str) -> str:
    with storage.draft_for(uri) as joined:
        for part in totals.lists:
            with storage.open_file(part) as lines:
                shutil.copyfileobj(lines, joined)
        joined.seek(0)
        storage.write(uri, joined)
    rejected, used = totals.sums["rejected"], totals.sums["used"]
    lost = totals.sums["lost_bytes"] / max(1, totals.sums["size"])
    finding = f"{rejected:,} of {rejected + used:,} rows cannot be used"
    if lost:  # a file that cannot be read counts as one row, but weighs as much as its bytes
        finding += f", among them files with {lost:.1%} of the bytes"
    finding += " (each has its `error`)" if memory.holds(uri) else f" (all are listed in {uri})"
    # A row to predict is not dropped: it gets a result that holds its error.
    share = max(lost, rejected / (rejected + used))
    is_too_much = not request.predicting and share > request.data.max_rejected_share
    if is_too_much or not (used or request.allows_none):
        fix = "Mend or remove them"
        if not request.predicting:
            fix += ", choose other data.splits, or raise data.max_rejected_share"
        raise InputError(f"{request.key}: {finding}. {fix}.{totals.named_rejects}")
    return f"{finding}:{totals.named_rejects}"


def _refuse_lost_classes(request: Request, totals: _Totals) -> None:
    """A rare class can vanish within the share of rows that may be rejected."""
    kept = sum(totals.labels.values(), Counter[str]())
    limit = max(0.5, request.data.max_rejected_share)
    for name, lost in totals.lost_labels.most_common():
        if lost > 1 and lost / (lost + kept[name]) > limit:
            raise InputError(
                f"{request.key}: {lost:,} of the {lost + kept[name]:,} rows of the class "
                f"{name!r:.80} cannot be used. Mend or remove them.{totals.named_rejects}"
            )


class NoTestRows(InputError):
    pass


def _refuse_empty_splits(request: Request, totals: _Totals, needed: list[str]) -> None:
    if not totals.splits or ("train" in needed and "train" not in totals.splits):
        fix = "Add data, or lower data.test_share and data.validation_share."
        fix = "All are marked as not to be learnt." if totals.sums["unlearnt"] else fix
        if totals.named and not totals.splits:
            fix = "All were rejected, such as {}: {}.".format(*totals.named[0])
        raise InputError(f"{request.key}: no rows are left to train on. {fix}")
    if "test" in needed and "test" not in totals.splits:
        if count := totals.sums["left_out"]:
            raise NoTestRows(
                f"{request.key}: no test row is left, for {count:,} held-out rows, their copies or "
                "their groups are trained on. Add new rows, or give other data.splits."
            )
        raise InputError(
            f"{request.key}: no row fell in the test split, where copies and groups go together. "
            "Add data, or raise data.test_share."
        )
    if split := next((s for s in totals.splits if needed and not totals.weights[s]), ""):
        raise InputError(f"data.weight: every row of the {split} split has the weight 0. Add data.")

"""Looks at the keys of all parts together, for what no part can know alone.

That is where the newest rows begin, and which copies and groups lie in two splits. The keys are
sorted into files on the local disk, at 14 bytes a row, so that memory stays flat.
"""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tpuflow.core.errors import InputError
from tpuflow.core.progress import Progress
from tpuflow.data.prefetch import read_ahead
from tpuflow.data.splitting.key_files import read_keys
from tpuflow.data.splitting.keys import Keys, among
from tpuflow.data.splitting.rule import LEFT_OUT, Moves, SplitRule

BUCKET_ROWS, MAX_BUCKETS = 2**20, 512
SAMPLED_TIMES = 2**20
PARTS_AT_ONCE = 4
# One row that makes up so much of a source, as one of defaults alone may, is no copy.
COMMON_SHARE, COMMON_RATIO = 0.2, 20
COMMON_OPENING = 0.05  # of chats that all begin with the same examples
_ENTRY = np.dtype([("hash", "u8"), ("part", "u4"), ("split", "u1"), ("may_move", "?")])


class Draft(NamedTuple):
    """A part as it was first prepared."""

    keys: str  # the URI of its file of them
    rule: SplitRule


class Settled(NamedTuple):
    parts: list[tuple[SplitRule, Moves]]
    by_chance: bool
    keys_are_groups: bool


def settle(
    drafts: Sequence[Draft],
    rows: int,
    has_ids: bool,
    are_texts: bool,
    repeat_by_chance: Callable[[], bool],
) -> Settled:
    """`repeat_by_chance` is asked only if some rows repeat."""
    rules = _with_times(drafts, rows) if any(d.rule.by_time for d in drafts) else None
    rules = rules or [draft.rule for draft in drafts]
    kind = rules[0].kind
    are_groups = kind in ("family", "group") or (has_ids and _ids_are_shared(drafts, rows))
    bound = [rule.model_copy(update={"keeps_keys": are_groups}) for rule in rules]
    shared = defaultdict[int, list[tuple[np.ndarray, np.ndarray]]](list)
    common, by_chance = [np.zeros(0, np.uint64)], None
    for of_groups in (False, True)[: 1 + (kind == "group")]:
        for bucket in _buckets(_entries(drafts, bound, of_groups), rows):
            hashes, counts = np.unique(bucket["hash"], return_counts=True)
            is_repeated = counts > 1
            if not is_repeated.any():
                continue
            if not of_groups:
                if by_chance := repeat_by_chance() if by_chance is None else by_chance:
                    break
                least = max(COMMON_SHARE * rows, COMMON_RATIO * float(np.median(counts)))
                if are_texts:
                    least = max(COMMON_OPENING * rows, COMMON_RATIO)
                is_common = counts > least
                common.append(hashes[is_common])
                is_repeated &= ~is_common
            for part, *found in _strays(bucket[among(bucket["hash"], hashes[is_repeated])]):
                shared[part].append((found[0], found[1]))
    parts, frequent = [], np.sort(np.concatenate(common))
    for number, rule in enumerate(rules):
        moves = Moves(common=frequent)
        if number in shared:  # the others keep their rule, and so their shards
            every, homes = map(np.concatenate, zip(*shared[number], strict=True))
            every, places = np.unique(every, return_index=True)
            rule, moves = bound[number], Moves(every, homes[places], frequent)
        parts.append((rule.model_copy(update={"by_chance": bool(by_chance)}), moves))
    return Settled(parts, bool(by_chance), are_groups)


def keys_of(drafts: Sequence[Draft]) -> Iterator[tuple[Keys, np.ndarray]]:
    """Yield the keys and the splits of the rows that each part keeps."""

    def read(draft: Draft) -> tuple[Keys, np.ndarray]:
        keys, splits = read_keys(draft.keys)
        if not draft.rule.span:
            return keys, splits
        return keys.take(kept := draft.rule.keeps(keys)), splits[kept]

    meter = Progress("comparing the rows of parts", len(drafts))
    for found in read_ahead(read, drafts, PARTS_AT_ONCE):
        yield found
        meter.advance()


def _entries(
    drafts: Sequence[Draft], rules: Sequence[SplitRule], of_groups: bool
) -> Iterator[np.ndarray]:
    for number, (rule, (keys, splits)) in enumerate(zip(rules, keys_of(drafts), strict=True)):
        entries = np.empty(len(splits), _ENTRY)
        entries["hash"] = keys.key if of_groups else keys.content
        entries["split"] = rule.splits(keys) if rule.by_time else splits
        entries["part"], entries["may_move"] = number, rule.may_move
        yield entries


def _buckets(entries: Iterable[np.ndarray], rows: int) -> Iterator[np.ndarray]:
    """Yield all entries again, those with one hash together and in their order."""
    count = min(MAX_BUCKETS, 1 + rows // BUCKET_ROWS)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(count)]
        for some in entries:
            numbers = (some["hash"] % np.uint64(count)).astype(np.uint16)
            ordered = some.take(np.argsort(numbers, kind="stable"))
            ends = np.bincount(numbers, minlength=count).cumsum()
            for file, bucket in zip(files, np.split(ordered, ends[:-1]), strict=True):
                file.write(bucket.data)
        for file in files:
            file.seek(0)
            yield np.frombuffer(file.read(), _ENTRY)


def _strays(entries: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield a part, the hashes that it has in the wrong split, and the right ones.

    Copies follow the first of them, so that one which is added moves no other. Where rows cannot
    move, the earliest split keeps them.
    """
    hashes, which = np.unique(entries["hash"], return_inverse=True)
    homes, splits, may_move = (
        np.full(len(hashes), LEFT_OUT, np.uint8),
        entries["split"],
        entries["may_move"],
    )
    movable, first = np.unique(which[may_move], return_index=True)
    homes[movable] = splits[may_move][first]
    np.minimum.at(homes, which[~may_move], splits[~may_move])
    strays = np.flatnonzero(splits != homes[which])
    parts, starts = np.unique(entries["part"][strays], return_index=True)
    for part, stray_rows in zip(parts.tolist(), np.split(which[strays], starts[1:]), strict=False):
        yield part, hashes[stray_rows], homes[stray_rows]


def _ids_are_shared(drafts: Sequence[Draft], rows: int) -> bool:
    """Whether different rows have one `data.id`, which then keeps them together as a group does."""
    sampled = np.uint64(min(2**64 - 1, 2**64 * BUCKET_ROWS // max(1, rows)))
    cut = [draft for draft in drafts if draft.rule.given == "train"]
    some = [keys.take(keys.key <= sampled) for keys, _ in keys_of(cut)] or [Keys.of(())]
    ids, contents = (np.concatenate(column) for column in list(zip(*some, strict=True))[:2])
    return len(np.unique(ids)) < len(np.unique(ids ^ (contents >> np.uint64(1))))


def _with_times(drafts: Sequence[Draft], rows: int) -> list[SplitRule]:
    """Rows of one time share a split, so the shares hold as nearly as that allows."""
    sampled, newest, every = [], [], 1 + rows // SAMPLED_TIMES
    for draft, (keys, _) in zip(drafts, keys_of(drafts), strict=True):
        times = keys.time[: None if draft.rule.by_time else 0]
        sampled.append(times[::every].copy())
        newest.append(times.max(initial=-np.inf))
    times, counts = np.unique(np.concatenate(sampled), return_counts=True)
    rule = next(draft.rule for draft in drafts if draft.rule.by_time)
    shares = {"test_from": rule.test_share, "validation_from": rule.validation_share}
    shares = {name: share for name, share in shares.items() if share}
    if len(times) <= len(shares):
        raise InputError(
            f"data.time: the rows have {len(times)} different times, too few for "
            f"{len(shares) + 1} splits. Name a finer column, add data, or set it to none."
        )
    later = np.append(np.cumsum(counts[::-1])[::-1] / counts.sum(), 0)  # from each time on
    starts, end = {}, len(times)
    for left, (name, share) in zip(range(len(shares), 0, -1), shares.items(), strict=True):
        end = left + int(abs(later[left:end] - later[end] - share).argmin())
        starts[name] = float(times[end])
    return [
        draft.rule.model_copy(update={n: start for n, start in starts.items() if start <= last})
        for draft, last in zip(drafts, newest, strict=True)
    ]

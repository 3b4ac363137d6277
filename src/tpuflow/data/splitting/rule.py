"""Gives each row of one part its split."""

import hashlib
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from tpuflow.config.settings import SPLITS, DataSettings
from tpuflow.core.manifests import Record
from tpuflow.core.mixing import splitmix
from tpuflow.data.splitting.keys import KeyKind, Keys, among, hash_of

TRAIN, VALIDATION, TEST, LEFT_OUT = range(4)
_NONE = np.zeros(0, np.uint64)


class SplitRule(Record):
    given: str
    kind: KeyKind = "name"
    test_share: float = 0
    validation_share: float = 0
    by_time: bool = False
    validation_from: float | None = None  # times, once all of the source has shown its own
    test_from: float | None = None
    span: tuple[float, float] | None = None  # of the times to keep, where the part has others
    numbers_repeats: bool = False  # where rows that differ may have one key
    by_chance: bool = False  # then rows that are alike are no copies
    keeps_keys: bool = False  # then no row may leave the split of its key

    @property
    def may_move(self) -> bool:
        """Whether a row may follow its copy into another split."""
        is_bound = self.by_time or self.keeps_keys or self.kind in ("family", "group")
        return self.given == "train" and not is_bound

    def keeps(self, keys: Keys) -> np.ndarray:
        if not self.span:
            return np.ones(len(keys.time), bool)
        return (keys.time >= self.span[0]) & (keys.time <= self.span[1])

    def splits(self, keys: Keys) -> np.ndarray:
        splits = np.full(len(keys.key), SPLITS.index(self.given), np.uint8)
        if self.by_time:
            for split, start in ((VALIDATION, self.validation_from), (TEST, self.test_from)):
                if start is not None:
                    splits[keys.time >= start] = split
            return splits
        # From opposite ends, so that changing one share leaves the other split as it was.
        positions = (keys.key >> 16) / 2**48
        splits[positions >= 1 - self.validation_share] = VALIDATION
        splits[positions < self.test_share] = TEST
        return splits


class Moves(NamedTuple):
    """What a part's rows must do because of rows elsewhere. All hashes are sorted."""

    shared: np.ndarray = _NONE  # contents and groups that are in another split too
    homes: np.ndarray = _NONE  # the one split that each of those may be in
    common: np.ndarray = _NONE  # contents that are too frequent to be copies
    barred: np.ndarray = _NONE  # keys and contents that a model to be scored was trained on

    @property
    def digest(self) -> list[str]:
        return [hashlib.sha256(values.tobytes()).hexdigest()[:32] for values in self]


def split_rule(
    given: str, offered: Collection[str], data: DataSettings, kind: KeyKind, by_time: bool
) -> SplitRule:
    if given != "train":
        return SplitRule(given=given, kind=kind)
    return SplitRule(
        given=given,
        kind=kind,
        test_share=0 if "test" in offered else data.test_share,
        validation_share=0 if "validation" in offered else data.validation_share,
        by_time=by_time,
    )


class Splitter:
    """Takes a part's rows in their order, and remembers what became of them."""

    def __init__(self, rule: SplitRule, moves: Moves) -> None:
        self._rule, self._moves, self._earlier = rule, moves, _NONE
        self.placed = [(Keys.of(()), np.zeros(0, np.uint8))]

    def place(self, keys: Keys) -> tuple[Keys, np.ndarray]:
        """Return the keys as they are stored, and the splits. A row that is no copy of those
        like it gets the content 0, and a key of its own."""
        rule, moves = self._rule, self._moves
        is_common = among(keys.content, moves.common) | rule.by_chance
        if rule.kind == "cells" and (rule.numbers_repeats or is_common.any()):
            keys = keys._replace(key=self._numbered(keys.key, is_common | rule.numbers_repeats))
        splits = rule.splits(keys)
        for hashes in (keys.content, keys.key)[: 1 + (rule.kind == "group")]:
            found = np.flatnonzero(among(hashes, moves.shared))
            homes = moves.homes[np.searchsorted(moves.shared, hashes[found])]
            stays = np.where(splits[found] > homes, LEFT_OUT, splits[found])
            splits[found] = homes if rule.may_move else stays
        if is_common.any():
            keys = self._set_apart(keys, is_common)
        is_barred = among(keys.key, moves.barred) | among(keys.content, moves.barred)
        splits[(is_barred & (splits != TRAIN)) | ~rule.keeps(keys)] = LEFT_OUT
        self.placed.append((keys, splits))
        return keys, splits

    def _numbered(self, keys: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Each further row with one key gets another."""
        order = np.argsort(keys, kind="stable")
        ordered, counts = keys[order], np.zeros(len(keys), np.uint64)
        first, last = (np.searchsorted(self._earlier, ordered, side) for side in ("left", "right"))
        counts[order] = last - first + np.arange(len(keys)) - np.searchsorted(ordered, ordered)
        self._earlier = np.insert(self._earlier, first, ordered)
        return np.where(chosen & (counts > 0), splitmix(keys + counts), keys)

    def _set_apart(self, keys: Keys, is_common: np.ndarray) -> Keys:
        """A model remembers them by their keys alone, whose numbers start anew in each file."""
        key, rule = keys.key, self._rule
        if rule.kind != "group" and (rule.by_time or rule.given != "train"):
            apart = splitmix(key ^ keys.time.view(np.uint64) ^ hash_of(rule.given.encode()))
            key = np.where(is_common, apart, key)
        return Keys(key, np.where(is_common, np.uint64(0), keys.content), keys.time)

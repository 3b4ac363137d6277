"""Cuts missing splits out of train, by a hash of each row, so that no row ever changes split."""

import hashlib
import re
from collections.abc import Collection
from typing import Any

from tpuflow.core.manifests import Record
from tpuflow.core.settings import DataSettings

# What people call the files and folders of each split.
USUAL_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}


class SplitRule(Record):
    given: str
    test_share: float = 0
    validation_share: float = 0

    def split_of(self, identity: bytes) -> str:
        position = (hash_of(identity) >> 16) / 2**48
        return next(split for split, holds in self.places(position) if holds)

    def places(self, position: Any) -> list[tuple[str, Any]]:
        """Say for each split whether it holds a position from 0 to 1, or each of an array."""
        # From opposite ends, so that changing one share leaves the other split as it was.
        low, high = self.test_share, 1 - self.validation_share
        middle = (position >= low) & (position < high)
        return [("test", position < low), ("validation", position >= high), (self.given, middle)]


def hash_of(identity: bytes) -> int:
    """One `data.id` falls in one split, whether its row is read as text or as a table's."""
    return int.from_bytes(hashlib.sha256(b"split" + identity).digest()[:8])


def split_rule(given: str, offered: Collection[str], data: DataSettings) -> SplitRule:
    if given != "train":
        return SplitRule(given=given)
    return SplitRule(
        given=given,
        test_share=0 if "test" in offered else data.test_share,
        validation_share=0 if "validation" in offered else data.validation_share,
    )


def usual_split(name: str) -> str:
    """The last word counts, as in `train_delays_test.csv`."""
    splits = {word: split for split, words in USUAL_NAMES.items() for word in words}
    return next(
        (splits[w] for w in reversed(re.findall("[a-z]+", name.lower())) if w in splits), ""
    )


def words_in(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))

"""What every kind of source tells of a row, so that one place can decide its split."""

import hashlib
import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import numpy as np

# What rows with one key have in common. All such rows are cut into one split.
KeyKind = Literal[
    "cells",  # their cells in the columns that make the key
    "name",  # `data.id`, a file's path, or the row itself
    "family",  # a molecule's scaffold, or a protein's words
    "group",  # `data.group`, which also holds across the splits that a source gives
]


class Key(NamedTuple):
    key: int = 0  # decides the row's split, so it must not change as the source grows
    content: int = 0  # the same for copies, whatever their names
    time: float = math.nan


class Keys(NamedTuple):
    """Of many rows. The hashes are uniform over uint64."""

    key: np.ndarray
    content: np.ndarray
    time: np.ndarray

    @classmethod
    def of(cls, keys: Iterable[Key]) -> "Keys":
        rows = np.array(list(keys), [("key", "u8"), ("content", "u8"), ("time", "f8")])
        return cls(*(np.ascontiguousarray(rows[name]) for name in cls._fields))

    def each(self) -> Iterable[Key]:
        return map(Key, *(values.tolist() for values in self))

    def take(self, chosen: np.ndarray) -> "Keys":
        return Keys(*(values[chosen] for values in self))


# Gives the keys to store, and each row's split, or None for one that is left out.
Place = Callable[[Keys], tuple[Keys, list[str | None]]]


def hash_of(identity: bytes) -> int:
    """One `data.id` falls in one split, whether its row is read as text or as a table's."""
    return int.from_bytes(hashlib.sha256(b"split" + identity).digest()[:8])


def among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`known` is sorted."""
    if not len(known):
        return np.zeros(len(hashes), bool)
    return known[np.searchsorted(known, hashes) % len(known)] == hashes

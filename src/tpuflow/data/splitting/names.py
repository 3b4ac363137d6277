"""Tells a split from the name of a file or a folder."""

import re

# What people call the files and folders of each split.
USUAL_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}


def usual_split(name: str) -> str:
    """The last word counts, as in `train_delays_test.csv`."""
    splits = {word: split for split, words in USUAL_NAMES.items() for word in words}
    return next(
        (splits[w] for w in reversed(re.findall("[a-z]+", name.lower())) if w in splits), ""
    )


def words_in(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))

"""The quick start, and the same command again."""

from collections.abc import Iterator
from pathlib import Path

import programs
from figures import Bench, Figure

QUICK_START = Path(__file__).parents[2] / "examples/digits.yaml"


def measure(bench: Bench) -> Iterator[Figure]:
    first, again = [], []
    for number in range(bench.rounds):
        for times in first, again:
            storage = f"storage={bench.folder / str(number)}"
            times.append(programs.run(QUICK_START, "--set", storage).seconds)
    yield Figure("The quick start again, s", "Its first run", again, first, "≤ 0.35")

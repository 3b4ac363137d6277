"""What a group is given, and what it gives back."""

import itertools
import operator
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from tabulate import tabulate

WARM_UP = 3  # steps
_BOUNDS = {"≤": operator.le, "≥": operator.ge, ">": operator.gt}


class Bench(NamedTuple):
    folder: Path
    rounds: int
    maxtext: Path
    torch_python: str


class Figure(NamedTuple):
    """A value of each side for each round. With none, `missing` says why."""

    name: str
    peer: str
    ours: Sequence[float] = ()
    theirs: Sequence[float] = ()
    target: str = ""  # of the ratio, as in "≤ 0.9"
    kind: Literal["timing", "compiler", "count", "estimate", "result"] = "timing"
    missing: str = ""

    def ratios(self) -> list[float]:
        return [one / other for one, other in zip(self.ours, self.theirs, strict=True)]

    def ratio_text(self) -> str:
        if not (ratios := self.ratios()):
            return f"not measured: {self.missing}"
        spread = f" ({min(ratios):.3f} to {max(ratios):.3f})" if len(ratios) > 1 else ""
        return f"{statistics.median(ratios):.3f}{spread}"

    def verdict(self) -> str:
        if not (self.target and self.ours):
            return self.target
        sign, bound = self.target.split()
        is_met = _BOUNDS[sign](statistics.median(self.ratios()), float(bound))
        return f"{self.target}: {'met' if is_met else 'MISSED'}"


def table(figures: Iterable[Figure]) -> str:
    def middle(values: Sequence[float]) -> str:
        if not values:
            return ""
        value = statistics.median(values)
        return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"

    rows = [
        (f.name, f.kind, middle(f.ours), f.peer, middle(f.theirs), f.ratio_text(), f.verdict())
        for f in figures
    ]
    heads = "Measure", "Kind", "tpuflow", "Peer", "The peer's", "Ratio (least to most)", "Target"
    return tabulate(rows, heads, "github", disable_numparse=True)


def steps_a_second(ends: Sequence[float]) -> float:
    """By the median step, from the times at which steps ended. The first ones warm up."""
    steps = [later - earlier for earlier, later in itertools.pairwise(ends[WARM_UP - 1 :])]
    return 1 / statistics.median(steps) if steps else 0

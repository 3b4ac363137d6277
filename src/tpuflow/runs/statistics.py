"""What a model knows of its training data's columns, and how other data differs from that."""

from collections.abc import Iterable

from tpuflow.core.manifests import Record


class ColumnStatistics(Record):
    rows: int  # that were sampled
    missing: float  # their share
    exempt: str = ""  # why the column is not compared
    edges: tuple[float, ...] = ()  # quantiles, where it holds numbers
    categories: tuple[str, ...] = ()  # or else the commonest values
    shares: tuple[float, ...] = ()  # of the values up to each edge, or of each category
    bounds: tuple[float, float] | None = None  # beyond which a number is far outside
    skips_zero: bool = False  # which is so common that it says nothing of the scale
    is_closed: bool = False  # whether those categories are as good as all that there are


Statistics = dict[str, ColumnStatistics]


class Shift(Record):
    source: str  # the setting that names the data
    column: str
    measure: float  # from 0 for the same distribution to 1 for no overlap
    is_gross: bool
    finding: str

    def __str__(self) -> str:
        return f"{self.source}: {self.column} {self.finding}"


def measures(shifts: Iterable[Shift]) -> dict[str, float]:
    """The largest of each column."""
    return {it.column: it.measure for it in sorted(shifts, key=lambda shift: shift.measure)}

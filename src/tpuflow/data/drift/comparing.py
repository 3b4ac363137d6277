"""Compares a sample with the statistics of a model's training data, column by column."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.data.drift.sampling import Columns
from tpuflow.runs.statistics import ColumnStatistics, Shift, Statistics

LEAST_SHIFT = 0.1
# Two samples of one distribution pass this Kolmogorov-Smirnov bound once in 20,000 comparisons.
CHANCE_BOUND = 2.3
LEAST_FAR, LEAST_UNSEEN = 5, 20  # rows, for a gross shift in numbers, and in what else there is
STRETCH_ROWS, STRETCH_SHARE = 40, 0.01
NEVER_MISSING, COMMON = 0.01, 0.01


def shifts_in(sample: Columns, known: Statistics, source: str) -> Iterator[Shift]:
    columns: dict[str, Any] = sample.numbers | sample.categories
    for name, values in columns.items():
        then, is_numeric = known.get(name), name in sample.numbers
        if not then or then.exempt or is_numeric != bool(then.edges):
            continue
        is_missing = ~np.isfinite(values) if is_numeric else values.is_null().to_numpy(False)
        given = values[~is_missing] if is_numeric else values.drop_null()
        distance, said = (_of_numbers if is_numeric else _of_categories)(then, given)
        rows = len(given), then.rows * (1 - then.missing)
        measure = distance if _is_telling(distance, *rows) else 0
        lost = abs(is_missing.mean() - then.missing)
        gaps = f"is missing in {is_missing.mean():.0%} of the rows, and was in {then.missing:.0%}"
        if _is_telling(lost, len(values), then.rows) and lost > measure:
            measure, said = lost, gaps
        gross = _far(then, values, sample.times) if is_numeric else _unseen(then, given)
        if then.missing < NEVER_MISSING and _are_most(is_missing, LEAST_UNSEEN):
            gross = float(is_missing.mean()), gaps
        if gross:
            measure, said = max(measure, gross[0]), gross[1]
        if measure:
            yield Shift(
                source=source,
                column=name,
                measure=round(measure, 4),
                is_gross=bool(gross),
                finding=said,
            )


def far_numbers(then: ColumnStatistics, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the places of the values that tell, and whether each is far outside."""
    places = np.flatnonzero(np.isfinite(values) & ((values != 0) | (not then.skips_zero)))
    low, high = then.bounds or (-np.inf, np.inf)
    return places, (values[places] < low) | (values[places] > high)


def far_stretch(are_far: np.ndarray) -> slice | None:
    """Find neighbouring rows of which most are far, as those of one bad day or file are."""
    size = max(STRETCH_ROWS, int(STRETCH_SHARE * len(are_far)))
    sums = np.append(0, np.cumsum(are_far))
    counts = sums[size:] - sums[:-size]
    if not len(counts) or counts.max() <= size / 2:
        return None
    return slice(start := int(counts.argmax()), start + size)


def _is_telling(distance: float, rows: float, rows_then: float) -> bool:
    by_chance = CHANCE_BOUND * math.sqrt(1 / max(1, rows) + 1 / max(1, rows_then))
    return distance > max(LEAST_SHIFT, by_chance)


def _are_most(flags: np.ndarray, least: int) -> bool:
    return flags.sum() >= least and flags.mean() > 0.5


def _of_numbers(then: ColumnStatistics, given: np.ndarray) -> tuple[float, str]:
    """The Kolmogorov-Smirnov distance, at the stored quantiles."""
    if not len(given):
        return 0, ""
    shares = np.searchsorted(np.sort(given), then.edges, "right") / len(given)
    distance = max(abs(shares - then.shares).max(), np.mean(given < then.edges[0]))
    median = then.edges[int(np.searchsorted(then.shares, 0.5))]
    return float(
        distance
    ), f"has shifted: its median is {np.median(given):.4g}, and was {median:.4g}"


def _of_categories(then: ColumnStatistics, given: pa.Array) -> tuple[float, str]:
    """The largest change in one category's share. All others count as one more."""
    if not len(given):
        return 0, ""
    count = int(np.sum(np.array(then.shares) >= COMMON))  # the rest were common by chance
    places = pc.index_in(given, pa.array(then.categories[:count], pa.string())).fill_null(count)
    shares = np.bincount(places.to_numpy(), minlength=count + 1) / len(given)
    before = np.append(then.shares[:count], max(0, 1 - sum(then.shares[:count])))
    most = int(abs(shares - before).argmax())
    what = f"{then.categories[most]!r:.40}" if most < count else "rare or new values"
    said = f"has shifted: {shares[most]:.0%} of the rows have {what}, and {before[most]:.0%} had"
    return float(abs(shares - before)[most]), said


def _far(
    then: ColumnStatistics, values: np.ndarray, times: np.ndarray | None
) -> tuple[float, str] | None:
    places, are_far = far_numbers(then, values)
    is_all = _are_most(are_far, LEAST_FAR)
    if not (rows := slice(None) if is_all else far_stretch(are_far)):
        return None
    far = places[rows][are_far[rows]]
    example = f"such as {np.sort(values[far])[len(far) // 2]:.6g}"
    where = "most of its values" if is_all else "most of its values in a stretch of rows"
    if times is not None and 1e8 < (time := times[far[len(far) // 2]]) < 4e9:
        where += f" around {np.datetime64(int(time), 's').astype('datetime64[D]')}"
    low, high = then.edges[0], then.edges[-1]
    said = f"has {where}, {example}, far outside those of training ({low:.6g} to {high:.6g})"
    return float(are_far[rows].mean()), said


def _unseen(then: ColumnStatistics, given: pa.Array) -> tuple[float, str] | None:
    are_new = ~pc.is_in(given, pa.array(then.categories, pa.string())).to_numpy(False)
    if not then.is_closed or not _are_most(are_new, LEAST_UNSEEN):
        return None
    example = given[int(are_new.argmax())].as_py()
    said = f"has {are_new.mean():.0%} of its values, such as {example!r:.40}, unseen in training"
    return float(are_new.mean()), said

"""The statistics that a model stores of its training data."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.data.drift import exemptions
from tpuflow.data.drift.comparing import far_numbers, far_stretch
from tpuflow.data.drift.sampling import Columns
from tpuflow.runs.statistics import ColumnStatistics, Statistics

QUANTILES, MAX_CATEGORIES, MAX_NAME = 20, 200, 200
FEW_VALUES = 32  # as counts and codes have, whose next value is no surprise
COMMON_ZERO = 0.1


def statistics_of(sample: Columns) -> Statistics:
    found = {name: _of_numbers(name, it, sample.times) for name, it in sample.numbers.items()}
    for name, values in sample.categories.items():
        found[name] = _of_categories(name, values, sample.times, name == sample.label)
    return found


def _of_numbers(name: str, values: np.ndarray, times: np.ndarray | None) -> ColumnStatistics:
    known = np.sort(values[np.isfinite(values)])
    described = ColumnStatistics(
        rows=len(values),
        missing=1 - len(known) / len(values),
        exempt=exemptions.of_numbers(name, values, times),
    )
    if not len(known):
        return described.model_copy(update={"exempt": "it had no values"})
    edges = np.unique(np.quantile(known, np.linspace(0, 1, QUANTILES + 1), method="nearest"))
    skips_zero = bool(COMMON_ZERO < np.mean(known == 0) < 1)
    bounds = _bounds(known[known != 0] if skips_zero else known)
    described = described.model_copy(
        update={
            "edges": tuple(edges.tolist()),
            "shares": tuple((np.searchsorted(known, edges, "right") / len(known)).tolist()),
            "bounds": bounds,
            "skips_zero": skips_zero,
        }
    )
    # A long tail that lies together, as in a sorted file, must not count against the next data.
    if far_stretch(far_numbers(described, values)[1]):
        bounds = min(bounds[0], float(known[0])), max(bounds[1], float(known[-1]))
    return described.model_copy(update={"bounds": bounds})


def _bounds(values: np.ndarray) -> tuple[float, float]:
    """From the bulk of the values, so that one stray number in training hides no later shift."""
    low, high = np.quantile(values, [0.01, 0.99], method="nearest").tolist()
    if len(np.unique(values)) <= FEW_VALUES:
        margin = 9 * max(abs(low), abs(high), float(np.all(values % 1 == 0)))
        return low - margin, high + margin
    # Below positive amounts there is no room for a margin, so a quarter of the least counts.
    return max(2 * low - high, low / 4 if low > 0 else -np.inf), 2 * high - low


def _of_categories(
    name: str, values: pa.Array, times: np.ndarray | None, is_label: bool
) -> ColumnStatistics:
    given = values.drop_null()
    counted = sorted((-it["counts"], it["values"]) for it in pc.value_counts(given).to_pylist())
    common = {it: -count for count, it in counted[:MAX_CATEGORIES] if len(it) <= MAX_NAME}
    covered = sum(count for count in common.values() if count > 1)
    return ColumnStatistics(
        rows=len(values),
        missing=values.null_count / len(values),
        exempt=exemptions.of_categories(name, values, times) if len(given) else "it had no values",
        categories=tuple(common),
        shares=tuple(count / len(given) for count in common.values()),
        is_closed=len(common) > 1 and covered >= 0.99 * len(given) and not is_label,
    )

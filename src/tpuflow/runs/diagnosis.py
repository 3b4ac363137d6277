"""Where a model fails on the test split."""

from tpuflow.core.manifests import Record


class Slice(Record):
    column: str
    value: str
    rows: int
    metrics: dict[str, float]


class Diagnosis(Record):
    slices: tuple[Slice, ...] = ()
    worst: tuple[dict[str, str], ...] = ()  # rows, as predictions show them
    # By column, how each metric changes when its values are shuffled.
    shuffled: dict[str, dict[str, float]] = {}
